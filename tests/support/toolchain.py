"""Small QNN graphs made by hand, with what they should compute."""

import numpy as np

from htpforge.qnn.graph import DataType, Encoding, Graph, Node, Role, Scalar, Source, Tensor


def constant(name, values, dtype=DataType.UINT_32, encoding=None):
    data = np.asarray(values, dtype.numpy)
    return Tensor(name, Role.CONSTANT, dtype, data.shape, encoding, data)


def conv_graph(name="net", *, width=6, channels=(3, 4), dtype=DataType.UFIXED_POINT_8, weight_bits=8):
    """A 1x1 convolution, NCHW outside and NHWC inside. Gives the graph and the float function."""
    inner, outer = channels
    real = np.random.default_rng(0).uniform(-1, 1, (1, 1, inner, outer)) / inner
    if dtype.is_quantized:
        activations = Encoding((2 / (2**dtype.bits - 1),), (-(2 ** (dtype.bits - 1)),))
        scales = np.abs(real).max(axis=(0, 1, 2)).astype(np.float32) / (2 ** (weight_bits - 1) - 1)
        per_channel = Encoding(tuple(scales.tolist()), (0,) * outer, axis=3)
        weight = constant("w", np.rint(real / scales), DataType[f"SFIXED_POINT_{weight_bits}"], per_channel)
    else:
        activations, weight = None, constant("w", real, dtype)

    def port(tensor, role, depth):
        source = Source(tensor, "float32", (1, depth, 5, width), (0, 3, 1, 2))
        return Tensor(tensor, role, dtype, (1, 5, width, depth), activations, source=source)

    params = {
        "stride": constant("conv_stride", [1, 1]),
        "pad_amount": constant("conv_pad_amount", [[0, 0], [0, 0]]),
        "group": Scalar(DataType.UINT_32, 1),
    }
    tensors = [port("x", Role.INPUT, inner), weight, port("y", Role.OUTPUT, outer)]
    node = Node("conv", "Conv2d", ["x", "w"], ["y"], params, origin="Conv 'stem/conv'")
    graph = Graph(name, {tensor.name: tensor for tensor in tensors}, [node])
    return graph, lambda x: np.einsum("nchw,co->nohw", x, real[0, 0])


def feed_for(graph):
    random = np.random.default_rng(1)
    return {t.source.name: random.uniform(-1, 1, t.source.shape).astype(np.float32) for t in graph.inputs}

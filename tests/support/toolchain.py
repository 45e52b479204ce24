"""Small QNN graphs made by hand, with what they should compute."""

import functools
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from htpforge import Artifact, Context
from htpforge.model.encoding import Encoding
from htpforge.qnn.compile.context import read_info
from htpforge.qnn.formats.files import write_graph
from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar, Source, Tensor
from support import REPO


def constant(name, values, dtype=DataType.UINT_32, encoding=None):
    data = np.asarray(values, dtype.numpy)
    return Tensor(name, Role.CONSTANT, dtype, data.shape, encoding, data)


def conv_graph(name="net", *, width=6, channels=(3, 4), dtype=DataType.UFIXED_POINT_8, weight_bits=8):
    """A 1x1 convolution, NCHW outside and NHWC inside. Gives the graph and the float function."""
    inner, outer = channels
    real = np.random.default_rng(0).uniform(-1, 1, (1, 1, inner, outer)) / inner
    if dtype.is_quantized:
        activations = Encoding.of(f"uint{dtype.bits}", 2 / (2**dtype.bits - 1), 2 ** (dtype.bits - 1))
        scales = np.abs(real).max(axis=(0, 1, 2)).astype(np.float32) / (2 ** (weight_bits - 1) - 1)
        per_channel = Encoding.of(f"int{weight_bits}", scales, axis=3)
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


def write_files(graph, folder):
    """The graph as qnn_codegen leaves it: the paths by output name."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {"cpp": folder / "model.cpp", "weights": folder / "model.bin", "net": folder / "model_net.json"}
    write_graph(graph, **files)
    return files


def run_compile_stage(folder, artifacts, **options):
    """Run htp_compile without the engine. Gives context.json's content."""
    from htpforge.stages.htp_compile import htp_compile

    folder.mkdir(parents=True, exist_ok=True)
    defaults = {name: o["default"] for name, o in htp_compile.options["properties"].items() if "default" in o}
    options = htp_compile.check({"soc": "SM8650", **defaults, **options}, [])
    outputs = {"context": folder / "context.bin", "info": folder / "context.json"}
    outputs["unshared"] = folder / "context.unshared.bin"
    for artifact in artifacts:
        suffix = f".{artifact.variant}" if artifact.variant else ""
        outputs[f"wrapper{suffix}"] = folder / f"model_ctx{suffix}.onnx"
    htp_compile.run(
        Context({"model" if options["backend"] == "ort" else "graph": artifacts}, options, outputs)
    )
    return read_info(outputs["info"])


def compile_files(folder, graph, **options):
    return run_compile_stage(folder, [Artifact(write_files(graph, folder / "codegen"))], **options)


_STOCK_ORT = """
import functools
import pickle, sys
import onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
options = ort.SessionOptions()
devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
session = ort.InferenceSession(sys.argv[1], options, enable_fallback=False)
names = [output.name for output in session.get_outputs()]
results = [dict(zip(names, session.run(None, feed))) for feed in pickle.load(sys.stdin.buffer)]
with open(sys.argv[2], "wb") as file:
    pickle.dump(results, file)
"""


def run_in_stock_ort(wrapper, feeds):
    """Each feed's outputs, from ONNX Runtime's QNN provider in a process that knows nothing of htpforge."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        command = [sys.executable, "-c", _STOCK_ORT, str(wrapper), str(results)]
        done = subprocess.run(command, input=pickle.dumps(list(feeds)), capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return pickle.loads(results.read_bytes())


def mixed_graph(names=("a", "b", "ids", "sum", "picked")):
    """Three inputs and two outputs: 16-bit channel-last, 16-bit flat, and int64 indices."""
    a, b, ids, total, picked = names
    wide, grid = DataType.UFIXED_POINT_16, Encoding.of("uint16", 4 / 65535, 32768)

    def port(name, role, shape, permutation, dtype=wide, outer="float32"):
        source = Source(name, outer, tuple(shape[axis] for axis in permutation), permutation)
        return Tensor(name, role, dtype, shape, grid if dtype is wide else None, source=source)

    tensors = [
        port(a, Role.INPUT, (1, 3, 3, 3), (0, 3, 1, 2)),
        port(b, Role.INPUT, (3,), (0,)),
        port(ids, Role.INPUT, (2,), (0,), DataType.INT_32, "int64"),
        port(total, Role.OUTPUT, (1, 3, 3, 3), (0, 3, 1, 2)),
        port(picked, Role.OUTPUT, (2,), (0,)),
    ]
    nodes = [
        Node("pick", "Gather", [b, ids], [picked], {"axis": Scalar(DataType.INT_32, 0)}),
        Node("add", "ElementWiseBinary", [a, b], [total], {"operation": Scalar(DataType.UINT_32, 0)}),
    ]
    random = np.random.default_rng(2)
    x, y = (random.uniform(-1, 1, shape).astype(np.float32) for shape in ((1, 3, 3, 3), (3,)))
    feed = {a: x, b: y, ids: np.array([2, 0])}
    expected = {total: x + y[:, None, None], picked: y[[2, 0]]}
    return Graph("mixed", {tensor.name: tensor for tensor in tensors}, nodes), feed, expected


@functools.cache
def quantized_example(precision):
    """The bundled example as a QDQ model, with ranges from noise: good to compile, not to judge accuracy."""
    from htpforge.graph.simplify import simplify
    from htpforge.paddle.convert import convert
    from htpforge.quant.calibrate import calibrate

    model = simplify(convert(REPO / "examples/rotation/model"), shapes={"x": [1, 3, 48, 48]})
    return calibrate(model, [example_feed()], precision=precision, recipe="fast")


def example_feed():
    return {"x": np.random.default_rng(3).uniform(-1, 1, (1, 3, 48, 48)).astype(np.float32)}

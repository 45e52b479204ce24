"""Tensors stay channel-last, and chains of reshapes and transposes cancel."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge.qnn.lowering import lower
from support.lowering import build, flags, ints, lowered, op, op_types, real, run_float, weights


def conv(x, inputs=4, outputs=4, spatial=2):
    return op("Conv", x, weights(outputs, inputs, *[1] * spatial))


def interpret(graph, feed):
    """A graph of data movement and fp16 arithmetic in numpy, by the definitions of the QNN ops."""
    values = {name: tensor.data for name, tensor in graph.tensors.items()}
    for tensor in graph.inputs:
        values[tensor.name] = feed[tensor.source.name].transpose(np.argsort(tensor.source.permutation))
    for node in graph.nodes:
        inputs, result = [values[name] for name in node.inputs], graph.tensors[node.outputs[0]]
        assert len(result.shape) <= 5
        match node.type:
            case "Reshape":
                values[result.name] = inputs[0].reshape(result.shape)
            case "Transpose":
                values[result.name] = inputs[0].transpose(node.params["perm"].data)
            case "ElementWiseBinary":
                values[result.name] = inputs[0] + inputs[1]
            case "Concat":
                values[result.name] = np.concatenate(inputs, node.params["axis"].value)
            case "ReduceMax":
                values[result.name] = inputs[0].max(tuple(node.params["axes"].data), keepdims=True)
        assert values[result.name].shape == result.shape
    (output,) = graph.outputs
    return values[output.name].transpose(output.source.permutation)


@st.composite
def shapes_of(draw, count, most_axes):
    """A shape with this many elements."""
    shape = []
    for _ in range(draw(st.integers(0, most_axes - 1))):
        shape.append(draw(st.sampled_from([size for size in range(1, 7) if count % size == 0])))
        count //= shape[-1]
    return draw(st.permutations([*shape, count]))


@st.composite
def chains(draw):
    shape = draw(shapes_of(draw(st.sampled_from([1, 24, 60, 144, 360])), 5))
    x = op("Identity", ints(*shape, high=999))
    for kind in draw(st.lists(st.sampled_from("rrrtttacm"), max_size=8)):
        axis = draw(st.integers(0, len(shape) - 1))
        if kind == "r":
            shape = draw(shapes_of(prod(shape), 7))
            x = op("Reshape", x, shape)
        elif kind == "t":
            perm = draw(st.permutations(range(len(shape))))
            x, shape = op("Transpose", x, perm=perm), [shape[axis] for axis in perm]
        elif kind == "a" and len(shape) <= 5:
            other = [size if draw(st.booleans()) else 1 for size in shape[axis:]]
            x = op("Add", x, draw(st.sampled_from([ints(*other), np.arange(prod(other)).reshape(other)])))
        elif kind == "c":
            x, shape = op("Concat", x, x, axis=axis), [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]]
        elif kind == "m":
            x, shape = op("ReduceMax", x, [axis]), [*shape[:axis], 1, *shape[axis + 1 :]]
    return op("Reshape", x, draw(shapes_of(prod(shape), 5)))


@settings(max_examples=120)
@given(chains(), st.sampled_from(["channel_last", "source"]))
def test_any_chain_of_moves_keeps_every_element_in_its_place(chain, io_layout):
    model, (feed,) = build({"y": chain}, 1)
    graph = lower(model, name="chain", io_layout=io_layout)
    np.testing.assert_array_equal(interpret(graph, feed), run_float(model, [feed])[0]["y:0"])


def test_a_convolutional_block_needs_no_transpose():
    x = conv(real(1, 4, 6, 8))
    gate = op("Sigmoid", conv(op("GlobalAveragePool", x)))
    shifted = op("Pad", op("Slice", op("Mul", x, gate), [1], [6], [2]), [0, 0, 1, 0, 0, 0, 0, 0])
    graph = lowered(op("Softmax", op("Concat", op("Add", shifted, weights(4, 1, 1)), x, axis=1), axis=1))
    assert not {"Transpose", "Reshape"} & set(op_types(graph))


def test_a_layer_norm_between_1d_convolutions_needs_no_transpose():
    mask = op("Cast", flags(1, 1, 9), to=1)
    x = op("Transpose", op("Mul", conv(real(1, 4, 9), spatial=1), mask), perm=[0, 2, 1])
    x = op("Transpose", op("LayerNormalization", x, weights(4), weights(4)), perm=[0, 2, 1])
    graph = lowered(conv(op("Relu", conv(x, spatial=1)), spatial=1))
    assert "Transpose" not in op_types(graph)
    assert op_types(graph).count("Reshape") == 3  # One for each input and output.


def test_patches_become_tokens_without_moving():
    tokens = op("Transpose", op("Reshape", conv(real(1, 3, 4, 4), 3, 8), [1, 8, 16]), perm=[0, 2, 1])
    assert op_types(lowered(op("MatMul", tokens, weights(8, 5)))) == ["Conv2d", "FullyConnected", "Reshape"]


def test_a_chain_of_transposes_and_reshapes_is_one_transpose():
    x = op("Transpose", op("Reshape", op("Transpose", real(6, 20)), [4, 5, 6]), perm=[2, 0, 1])
    assert op_types(lowered(op("Transpose", op("Relu", op("Reshape", x, [6, 20]))))) == [
        "ElementWiseNeuron",
        "Transpose",
    ]


def test_a_transposed_factor_is_a_flag_on_the_product():
    (node,) = lowered(op("MatMul", real(2, 5, 8), op("Transpose", real(2, 6, 8), perm=[0, 2, 1]))).nodes
    assert (node.type, node.params["transpose_in1"].value) == ("MatMul", True)


@pytest.mark.parametrize(("io_layout", "transposes"), [("channel_last", 0), ("source", 2)])
def test_io_layout_says_who_transposes(io_layout, transposes):
    graph = lowered(conv(real(1, 3, 3, 3), 3, 3), io_layout=io_layout)
    assert op_types(graph).count("Transpose") == transposes
    expected = (0, 1, 2, 3) if transposes else (0, 3, 1, 2)
    assert [tensor.source.permutation for tensor in (*graph.inputs, *graph.outputs)] == [expected] * 2


@pytest.mark.parametrize(
    ("root", "shape"),
    [
        (op("Relu", real(1, 3, 5, 7)), (1, 5, 7, 3)),
        (conv(op("Relu", real(1, 4, 9)), spatial=1), (1, 9, 4)),
        (op("Relu", real(1, 4, 9)), (1, 4, 9)),
        (conv(op("Transpose", op("Relu", real(1, 5, 7, 4)), perm=[0, 3, 1, 2])), (1, 5, 7, 4)),
        (op("MatMul", real(1, 2, 5, 8), real(1, 2, 8, 3)), (1, 2, 5, 8)),
    ],
    ids=["image", "signal", "tokens", "NHWC already", "attention cache"],
)
def test_only_inputs_that_have_channels_go_channel_last(root, shape):
    assert lowered(root, "w8a8").inputs[0].shape == shape

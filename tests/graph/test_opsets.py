import numpy as np
import onnx
import pytest

from htpforge import UserError
from htpforge.graph.simplify import simplify
from support.graph import assert_static, model, ops, random_feed, run, simplified

INPUT = "float[1,4,6,6] x"
NEWEST = onnx.defs.onnx_opset_version()


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (
            9,
            "p = Pad<pads=[0,0,1,1,0,0,1,1]>(x) y = Clip<min=0.0, max=6.0>(p)",
        ),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (12, "y = Softmax<axis=-1>(x)"),
        (11, "u = Unsqueeze<axes=[0,-1]>(x) s = Squeeze<axes=[1]>(u) y = Relu(s)"),
        (11, "a, b = Split<axis=1, split=[1,3]>(x) y = Add(a, b)"),
        (13, "a, b = Split<axis=1>(x) y = Add(a, b)"),
        (11, "y = ReduceSum<axes=[1], keepdims=0>(x)"),
        (17, "y = ReduceMean<axes=[-1,2]>(x)"),
        (17, "y = ReduceMax(x)"),
        (11, "y, mask = Dropout<ratio=0.5>(x)"),
        (11, 'y = Resize<mode="linear">(x, none, scales)'),
        (11, "y = BatchNormalization<momentum=0.9>(x, ones, ones, ones, ones)"),
        (16, 'y = GridSample<mode="bilinear">(x, grid)'),
        (11, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, batch)"),
        (15, "y = CastLike(x, batch)"),
        (17, "y = MaxPool<kernel_shape=[2,2], strides=[3,2], pads=[0,0,1,1], ceil_mode=1>(x)"),
        (22, "y = MaxPool<kernel_shape=[1,3], strides=[3,2], ceil_mode=1>(x)"),
        (22, "y = AveragePool<kernel_shape=[2,3], strides=[3,2], pads=[0,0,1,0], ceil_mode=1>(x)"),
        (17, "y = com.microsoft.Gelu(x)"),
        (17, "y = com.microsoft.FastGelu(x, gain)"),
        (17, "y = com.microsoft.QuickGelu(x)"),
        (23, "y = RMSNormalization(x, gain)"),
        (23, "y = Attention<is_causal=1>(x, x, x)"),
        (24, "y = Swish<alpha=0.5>(x)"),
    ],
)
def test_each_opset_keeps_its_meaning(opset, body):
    if opset > NEWEST:
        pytest.skip(f"this onnx has no opset {opset}")
    constants = {
        "none": (0,),
        "scales": [1, 1, 1.5, 2],
        "ones": np.ones(4),
        "grid": (1, 2, 2, 2),
        "gain": (6,),
    }
    simplified(model(INPUT, body, opset=opset, boxes=[[1.0, 1, 4, 5]], batch=[0], **constants))


def test_group_norm_of_opset_18_has_one_scale_for_each_group():
    body = "y = GroupNormalization<num_groups=2>(x, scale, bias)"
    old = model(INPUT, body, opset=18, scale=[2.0, 3.0], bias=[0.0, 1.0])
    new = model(INPUT, body, scale=[2.0, 2, 3, 3], bias=[0.0, 0, 1, 1])
    feed = random_feed(new)
    np.testing.assert_allclose(run(simplify(old), feed)[0], run(new, feed)[0], atol=1e-5)


def test_a_gemm_of_higher_rank_is_a_matrix_product():
    constants = {"w": (5, 6), "b": (5,)}
    new = model(INPUT, "y = Gemm<transB=1>(x, w, b)", opset=NEWEST, **constants)
    old = model(INPUT, "t = Transpose(w) p = MatMul(x, t) y = Add(p, b)", **constants)
    feed = random_feed(old)
    np.testing.assert_allclose(run(simplify(new), feed)[0], run(old, feed)[0], atol=1e-5)


def test_a_model_newer_than_the_runtime_is_read():
    body = "c = Conv(x, w) d = Cast<to=1>(c) y = Relu(d)"
    old, new = model(INPUT, body, w=(2, 4, 1, 1)), model(INPUT, body, opset=NEWEST, w=(2, 4, 1, 1))
    new.ir_version = 99
    result, feed = simplify(new), random_feed(old)
    assert_static(result)
    assert ops(result) == ["Conv", "Relu"]
    np.testing.assert_array_equal(run(result, feed)[0], run(old, feed)[0])


def test_an_opset_newer_than_onnx_is_refused():
    with pytest.raises(UserError, match=f"opset {NEWEST + 1}"):
        simplify(model(INPUT, "y = Relu(x)", opset=NEWEST + 1))

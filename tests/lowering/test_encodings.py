"""QDQ models as other tools write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

from htpforge.qnn.graph import DataType
from htpforge.qnn.lowering import lower
from htpforge.runners.emulator import emulate
from support.lowering import (
    build,
    db_by_output,
    ints,
    lowered,
    op,
    op_types,
    real,
    rounded,
    run_float,
    weights,
)


def network():
    x = op("Relu", op("Conv", real(1, 3, 8, 8), weights(8, 3, 3, 3), weights(8), pads=[1] * 4))
    x = op("Add", x, op("Clip", op("Conv", x, weights(8, 1, 3, 3), group=8, pads=[1] * 4), 0.0, 6.0))
    x = op("Flatten", op("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4]))
    return op(
        "Gemm", op("Add", op("MatMul", x, weights(32, 16)), weights(16)), weights(5, 16), weights(5), transB=1
    )


@pytest.mark.parametrize(
    ("activations", "weight_type", "per_channel"),
    [
        ("QInt8", "QInt8", True),
        ("QUInt8", "QUInt8", False),
        ("QUInt16", "QInt8", False),
        ("QInt16", "QUInt16", False),
    ],
)
def test_a_model_from_onnx_runtimes_quantizer_runs_wholly_in_fixed_point(
    tmp_path, activations, weight_type, per_channel
):
    model, feeds = build({"y": network()}, 4)
    pending = iter(feeds)
    reader = type(
        "Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(pending, None)}
    )
    kinds = {
        "activation_type": quantization.QuantType[activations],
        "weight_type": quantization.QuantType[weight_type],
    }
    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "qdq.onnx", reader(), per_channel=per_channel, **kinds
    )
    graph = lower(onnx.load(tmp_path / "qdq.onnx"), name="net")
    assert DataType.FLOAT_16 not in {tensor.dtype for tensor in graph.tensors.values()}
    assert db_by_output(run_float(model, feeds), emulate(graph, feeds))["y:0"] > 28


def test_unusual_encodings_give_what_onnx_runtime_gives():
    w, scales = weights(4, 3, 1, 1), np.float32([0.01, 0.02, 0.008, 0.015])
    int4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)

    def narrow(x):
        return rounded(x, 1 / 32, np.uint8(128))

    def wide(x):
        return rounded(x, 1 / 4096, np.uint16(30000))

    def conv(kernel, before=narrow, after=narrow):
        return after(op("Conv", before(real(1, 3, 4, 4, low=-1.0, high=1.0)), kernel))

    per_channel = rounded(w, scales, np.zeros(4, np.int8), axis=0)
    cases = {
        "weights quantized in the graph": conv(per_channel),
        "unsigned symmetric weights": conv(rounded(w, scales, np.full(4, 128, np.uint8), axis=0)),
        "4-bit weights": conv(rounded(w, scales * 16, np.zeros(4, int4), axis=0)),
        "8 bits in and 16 out": conv(per_channel, after=wide),
        "16 bits in and 8 out": conv(per_channel, before=wide),
        "float weights": conv(w),
        "float output": conv(per_channel, after=lambda y: y),
        "signed relu": conv(per_channel, after=lambda y: rounded(op("Relu", y), 1 / 32, np.int8(0))),
        "transposed weights": narrow(
            op(
                "MatMul",
                narrow(real(2, 3)),
                op("Transpose", rounded(weights(4, 3), scales, np.zeros(4, np.int8), axis=0)),
            )
        ),
        "mixed factors": wide(op("MatMul", wide(real(4, 3)), narrow(real(3, 5, low=-0.5, high=0.5)))),
        "mixed terms": wide(op("Add", narrow(real(4, 3)), wide(real(4, 3)))),
        "requantized": wide(narrow(real(4, 3))),
        "free sigmoid": wide(op("Sigmoid", wide(real(4, 3)))),
        "free softmax": wide(op("Softmax", wide(real(4, 3)))),
        "free hard sigmoid": wide(op("HardSigmoid", wide(real(4, 3)))),
        "free tanh": wide(op("Tanh", wide(real(4, 3)))),
        "rescaled pool": wide(op("MaxPool", narrow(real(1, 3, 4, 4)), kernel_shape=[2, 2])),
        **{
            f"{dtype} input": narrow(
                op(
                    "Neg",
                    op(
                        "DequantizeLinear",
                        ints(4, 3, low=low, high=100, dtype=dtype),
                        0.03,
                        np.array(7, dtype),
                    ),
                )
            )
            for dtype, low in (("uint8", 0), ("int8", -100))
        },
        **{
            f"{dtype} output": op("QuantizeLinear", real(4, 3), 0.03, np.array(70, dtype))
            for dtype in ("uint8", "int8")
        },
    }
    model, feeds = build(cases)
    found = db_by_output(run_float(model, feeds), emulate(lower(model, name="cases"), feeds))
    assert {name: db for name, db in found.items() if db < 33} == {}


@pytest.mark.parametrize("clamp", [lambda x: op("Relu", x), lambda x: op("Clip", x, 0.0, 6.0)])
def test_a_relu_is_folded_into_the_encoding_before_it(clamp):
    root = clamp(op("Conv", real(1, 3, 4, 4), weights(4, 3, 3, 3)))
    assert op_types(lowered(root, "w8a8")) == ["Conv2d"]
    assert op_types(lowered(root, "fp16")) == ["Conv2d", "ElementWiseNeuron"]


def test_a_layer_with_float_weights_is_never_quantized_in_silence():
    root = rounded(op("MatMul", rounded(real(2, 3), 0.02, np.uint8(128)), weights(3, 4)), 0.05, np.uint8(128))
    assert op_types(lower(build({"y": root})[0], name="net")) == ["Dequantize", "FullyConnected", "Quantize"]


def test_a_bias_after_a_matrix_product_joins_it():
    assert op_types(lowered(op("Add", op("MatMul", real(2, 3), weights(3, 4)), weights(4)), "w8a8")) == [
        "FullyConnected"
    ]


def test_int64_inputs_become_int32_and_stay_unquantized():
    (tensor,) = lowered(op("Gather", weights(10, 4), ints(1, 5)), "w8a16").inputs
    assert (tensor.dtype, tensor.encoding, tensor.source.dtype) == (DataType.INT_32, None, "int64")


def test_a_16_bit_convolution_has_no_mean_error():
    kernel = rounded(weights(16, 4, 1, 1), np.full(16, 1 / 127, np.float32), np.zeros(16, np.int8), axis=0)
    x = rounded(real(1, 4, 16, 16, low=-0.1, high=0.1), 1 / 512, np.uint16(20011))
    model, feeds = build({"y": rounded(op("Conv", x, kernel), 1 / 65536, np.uint16(32768))}, 1)
    error = emulate(lower(model, name="net"), feeds)[0]["y:0"] - run_float(model, feeds)[0]["y:0"]
    unit = (
        256 / 512 / 127
    )  # What HTP's accumulator counts in. Rounding down alone would be off by half of it.
    assert abs(error.mean()) < 0.2 * unit


def test_a_pruned_channel_with_a_tiny_scale_keeps_its_bias():
    scales = np.float32([1 / 127, 1e-13, 1 / 127, 1e-13])
    kernel = op(
        "DequantizeLinear", (weights(4, 3, 3, 3) * 127).astype(np.int8), scales, np.zeros(4, np.int8), axis=0
    )
    cases = {
        str(steps): rounded(
            op("Conv", rounded(real(1, 3, 6, 6), 4 / steps, middle), kernel, weights(4) * 4),
            32 / steps,
            middle,
        )
        for steps, middle in ((256, np.uint8(128)), (65536, np.uint16(32768)))
    }
    model, feeds = build(cases)
    assert min(db_by_output(run_float(model, feeds), emulate(lower(model, name="net"), feeds)).values()) > 33

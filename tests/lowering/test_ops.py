"""Every lowered op on the HTP emulator, against ONNX Runtime's float result."""

import runpy

import pytest

from htpforge.errors import BuildWarning
from htpforge.qnn.lowering import lower
from htpforge.qnn.lowering.registry import LOWERINGS
from htpforge.runners.emulator import emulate
from support import REPO
from support.lowering import (
    PRECISIONS,
    build,
    db_by_output,
    on_emulator,
    op,
    quantized,
    real,
    run_float,
    weights,
)
from support.lowering_cases import FAMILIES

LEAST_DB = {"w8a8": 30, "w8a16": 40, "w16a16": 55, "fp16": 45}
HELPERS = {"Reshape", "Transpose", "Convert", "Quantize", "Dequantize", "Cast"}
HELPERS |= {"StridedSlice", "Concat", "Tile", "ElementWiseBinary", "ElementWiseUnary"}


def check(cases, precision, io_layout="channel_last"):
    graph, found = on_emulator(cases, precision, io_layout)
    assert {name: round(db) for name, db in found.items() if db < LEAST_DB[precision]} == {}
    emitted = {(node.origin.split()[0], node.type) for node in graph.nodes if node.type not in HELPERS}
    assert {(op, type) for op, type in emitted if type not in LOWERINGS[op].qnn_ops} == set()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_agree_with_onnx_runtime(family, precision):
    check(FAMILIES[family], precision)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["convolutions", "products"])
def test_layers_with_16_bit_weights_agree_with_onnx_runtime(family):
    check({name: case for name, case in FAMILIES[family].items() if name != "3-d"}, "w16a16")


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_oblong_depthwise_windows_with_a_stride_compile_between_transposes(precision):
    cases = {
        str(taps): op("Conv", real(1, 8, 16, 16), weights(8, 1, *taps), group=8, strides=[2, 2])
        for taps in [(3, 1), (1, 5), (3, 7)]
    }
    check(cases, precision, "source")


@pytest.mark.parametrize("taps", [1, 3, 5])
def test_a_dead_channel_leaves_the_others_of_a_strided_depthwise_layer_alone(taps):
    def layer(quiet, loud):
        kernel = weights(32, 1, taps, taps)
        kernel[1] *= quiet
        kernel[5] = -loud * abs(kernel[5])
        return op("Conv", real(1, 32, 8, 8, low=0.0), kernel, 4 * weights(32), group=32, strides=[2, 2])

    cases = {
        f"{quiet} clipped {loud}": op("Relu", layer(quiet, loud)) for quiet, loud in [(0, 9), (0.01, 30)]
    }
    check(cases | {"zero": layer(0, 1), "faint": layer(1e-3, 1)}, "w8a16")


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_values_are_interpolated_before_a_join_clips_them(precision):
    def joined(side):
        resized = op("Resize", real(1, 16, 8, 8), None, None, [1, 16, side, side], mode="linear")
        return op("Concat", resized, real(1, 4, side, side, low=-0.5, high=0.5), axis=1)

    check({"down": joined(4), "clipped": op("Relu", joined(16))}, precision)


def test_a_window_too_large_for_16_bit_weights_gets_8():
    image = real(1, 16, 12, 24, low=0.0)
    cases = {
        "tall": op("Conv", image, weights(8, 16, 9, 1)),
        "dilated": op("Conv", image, weights(8, 16, 1, 7), dilations=[1, 2]),
        "depthwise": op("Conv", image, weights(16, 1, 9, 9), group=16, strides=[2, 2]),
        "transposed": op("ConvTranspose", image, weights(16, 8, 1, 20), strides=[1, 2]),
        "transposed groups": op("ConvTranspose", image, weights(16, 3, 1, 13), weights(6), group=2),
    }
    with pytest.warns(BuildWarning, match="gets 8-bit weights"):
        assert min(on_emulator(cases, "w16a16")[1].values()) > 35


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_agree_with_onnx_runtime_in_the_sources_layout(family):
    check(FAMILIES[family], "w8a16", "source")


def test_16_bit_products_run_on_a_chip_before_v73():
    cases = {name: FAMILIES["products"][name] for name in ("heads", "transposed second", "constant batch")}
    model, feeds = build(
        cases | {"norm": FAMILIES["norms"]["layer"], "batch norm": FAMILIES["norms"]["batch"]}
    )
    graph = lower(quantized(model, feeds, "w8a16"), name="cases")
    assert min(db_by_output(run_float(model, feeds), emulate(graph, feeds, soc="QCS6490")).values()) > 35


def test_every_lowered_op_has_a_case():
    tested = {node.op_type for cases in FAMILIES.values() for node in build(cases, 0)[0].graph.node}
    tested |= {"RMSNormalization", "RotaryEmbedding"}  # They need opset 23, and tests/language runs them.
    assert set(LOWERINGS) - tested == {
        "QuantizeLinear",
        "DequantizeLinear",
    }  # Those are in every quantized case.


def test_the_op_table_in_the_docs_is_current():
    page = (REPO / "docs/qnn-ops.md").read_text(encoding="utf-8")
    with_table = runpy.run_path(REPO / "docs/make_qnn_ops.py")["with_table"]
    assert page == with_table(page), "run: python docs/make_qnn_ops.py"

import onnx

from htpforge.model.ops import OPS
from htpforge.qnn.lowering import lower  # noqa: F401  (fills the table)
from htpforge.qnn.lowering.registry import LOWERINGS


def test_every_lowered_op_has_a_row_and_every_row_is_an_onnx_op():
    assert LOWERINGS and not LOWERINGS.keys() - OPS.keys()
    assert not [op for op in OPS if not onnx.defs.has(op)]

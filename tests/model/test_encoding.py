import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from htpforge.model.encoding import Encoding
from htpforge.runtime import cpu_session
from support.models import noise, onnx_model


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8", "uint16"])
@given(st.integers(0, 1), st.sampled_from([None, 2, 3]), st.integers(0, 99))
def test_rounding_by_channel_or_block_is_that_of_onnx_runtime(dtype, axis, block_size, seed):
    values = noise(4, 7, seed=seed) * 3
    shape = [values.shape[axis]]
    if block_size:
        shape = [-(-size // block_size) if index == axis else size for index, size in enumerate(values.shape)]
    random = np.random.default_rng(seed)
    scale, zero = random.uniform(0.05, 1, shape), random.integers(0, 8, shape)
    where = f"<axis = {axis}, block_size = {block_size or 0}>"
    body = f"q = QuantizeLinear{where}(x, s, z) y = DequantizeLinear{where}(q, s, z)"
    model = onnx_model(f"(float[4,7] x) => (float[4,7] y) {{{body}}}", s=scale)
    model.graph.initializer.append(helper.make_tensor("z", getattr(TensorProto, dtype.upper()), shape, zero))
    [expected] = cpu_session(model).run(None, {"x": values})
    np.testing.assert_array_equal(Encoding.of(dtype, scale, zero, axis, block_size).round(values), expected)


def test_it_is_a_value():
    one = Encoding.of("int4", [0.5, 2], axis=0)
    assert {one} == {Encoding.of("int4", np.float32([0.5, 2]), [0, 0], 0)}
    assert one not in (Encoding.of("int8", [0.5, 2], axis=0), Encoding.of("int4", [0.5, 2], axis=1))
    with pytest.raises(ValueError, match="read-only"):
        one.scale[0] = 1

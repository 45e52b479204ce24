"""The weights of large models, which stay in files that are mapped into memory.

A ModelProto cannot hold those, so it names each as external data at `#n`: the nth array of this process.
`io.save` writes them out, and `runtime.cpu_session` hands them to ONNX Runtime where they lie.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from htpforge.model.arrays import is_worth_mapping, mapped

LARGE_MODEL = 2**28
"""In bytes of weights. Below this, they are simply held in the protobuf."""

_arrays: list[np.ndarray] = []


def is_large(size: int) -> bool:
    return size >= LARGE_MODEL


def to_tensor(array: np.ndarray, name: str, large: bool) -> TensorProto:
    """`large` says that it belongs to a large model."""
    if not (large and is_worth_mapping(array.dtype, array.size)):
        return numpy_helper.from_array(array, name)
    _arrays.append(mapped(array))
    return external(array, name, location=f"#{len(_arrays) - 1}")


def external(array: np.ndarray, name: str, **place: object) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def is_mapped(tensor: TensorProto) -> bool:
    return len(tensor.external_data) == 1 and tensor.external_data[0].value.startswith("#")


def array_at(location: str) -> np.ndarray:
    return _arrays[int(location[1:])]


def to_array(tensor: TensorProto) -> np.ndarray:
    return array_at(tensor.external_data[0].value) if is_mapped(tensor) else numpy_helper.to_array(tensor)

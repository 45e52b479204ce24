"""What the model wants of a sample, and the check that an array is that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from htpforge.errors import UserError, did_you_mean
from htpforge.model.arrays import Feed
from htpforge.model.metadata import FLAG_INPUTS
from htpforge.model.ops import facts

if TYPE_CHECKING:
    import onnx


# Raw files for a model that starts with one of these are read in the model's own layout.
_LAYOUT_UNTOLD = {"GlobalMaxPool", "GridSample", "GroupNormalization", "LRN"}


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    channel_first: bool = False
    is_flags: bool = False  # whether simplify took it to hold only 0 and 1

    def __str__(self) -> str:
        return f"input {self.name!r} is {self.dtype} {list(self.shape)}"


def model_inputs(model: "onnx.ModelProto") -> list[ModelInput]:
    from onnx.helper import tensor_dtype_to_np_dtype

    constants = {tensor.name for tensor in model.graph.initializer}
    flags = [n for entry in model.metadata_props if entry.key == FLAG_INPUTS for n in json.loads(entry.value)]
    found = []
    for value in model.graph.input:
        if value.name in constants:
            continue
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value for dim in tensor.shape.dim)
        if not all(size > 0 for size in shape):
            raise UserError(
                f"The model's input {value.name!r} has a free dimension.",
                "Pass the model through a stage with `uses: simplify`, and give it `shapes`.",
            )
        dtype = tensor_dtype_to_np_dtype(tensor.elem_type)
        found.append(
            ModelInput(
                value.name, dtype, shape, _is_channel_first(model.graph, value.name), value.name in flags
            )
        )
    return found


def _is_channel_first(graph: "onnx.GraphProto", name: str) -> bool:
    """Whether the input reaches an op that wants channels first, with its axes still in their order."""
    reached = {name}
    for node in graph.node:
        row = facts(node.op_type)
        reorders = row.rearranges or node.op_type in ("Flatten", "Squeeze", "Unsqueeze", "Gather", "Gemm")
        if reached.intersection(node.input) and not reorders:
            if row.channels_first and node.op_type not in _LAYOUT_UNTOLD:
                return True
            reached.update(node.output)
    return False


def make_feed(source: str, arrays: object, inputs: Sequence[ModelInput]) -> Feed:
    """Check one array, or a map from input names to arrays, and give it the model's types and shapes."""
    names = [wanted.name for wanted in inputs]
    if not isinstance(arrays, Mapping):
        if len(inputs) != 1:
            raise UserError(
                f"{source}: this is one array, but the model has {len(inputs)} inputs: {', '.join(names)}.",
                "Save each sample as an .npz with an array for each input, under the input's name.",
            )
        arrays = {names[0]: arrays}
    elif len(inputs) == len(arrays) == 1:
        arrays = {names[0]: next(iter(arrays.values()))}
    for name in names:
        if name not in arrays:
            raise UserError(
                f"{source}: it has no array for input {name!r}, only {list(arrays)}.",
                f"Name the arrays after the model's inputs. {did_you_mean(name, map(str, arrays))}".strip(),
            )
    return {w.name: _reshaped(source, _typed(source, np.asarray(arrays[w.name]), w), w) for w in inputs}


def _typed(source: str, array: np.ndarray, wanted: ModelInput) -> np.ndarray:
    kind = wanted.dtype.kind
    if array.dtype.kind not in ("f" if kind == "f" else "iub"):
        raise UserError(
            f"{source}: it holds {array.dtype}, but {wanted}.",
            f"Save it as {wanted.dtype}, with any preprocessing done.",
        )
    with np.errstate(over="ignore"):
        converted = array.astype(wanted.dtype)
    bad = ~np.isfinite(converted) if kind == "f" else converted != array
    if bad.any():
        index = [int(i) for i in np.argwhere(bad)[0]]
        value = array[tuple(index)]
        cause = "NaN" if np.isnan(value) else f"{value}, which is out of range for {wanted.dtype},"
        raise UserError(
            f"{source}: input {wanted.name!r} holds {cause} at {index}.", "Mend or remove this sample."
        )
    if wanted.is_flags and (others := converted[(converted != 0) & (converted != 1)]).size:
        raise UserError(
            f"{source}: input {wanted.name!r} holds {others[0]:g}, but it masks a Softmax, and simplify "
            "took it to hold only 0 and 1.",
            "If other values are meant, set `binary_masks: false` on simplify. The logits then need fp16.",
        )
    return converted


def _reshaped(source: str, array: np.ndarray, wanted: ModelInput) -> np.ndarray:
    """A sample without the batch axis, or with a batch of one, fills the whole batch."""
    item = wanted.shape[1:]
    if array.shape == wanted.shape or (wanted.shape and array.shape in (item, (1, *item))):
        return np.broadcast_to(array, wanted.shape)
    permuted = sorted(size for size in array.shape if size != 1) == sorted(s for s in wanted.shape if s != 1)
    raise UserError(
        f"{source}: its shape is {list(array.shape)}, but {wanted}.",
        "Save it in the source model's layout and rank."
        if permuted
        else "Save one sample a file in that shape, or change `shapes` on the simplify stage.",
    )

"""Made-up inputs that a model can take: token ids inside their table, masks with something to attend to."""

from collections.abc import Collection

import numpy as np
import onnx

from htpforge.model.arrays import Feed

_KEEPS_VALUES = {"Cast", "Expand", "Identity", "Reshape", "Slice", "Split", "Transpose"}


def make_feed(model: onnx.ModelProto, flags: Collection[str], trial: int, tame: bool) -> Feed:
    """Inputs for a static model. `tame` ones are small and positive, for models that take no others."""
    rng = np.random.default_rng(trial)
    graph = model.graph
    infos = *graph.input, *graph.value_info, *graph.output
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in infos}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    length = min((shapes[v.name][-1] for v in graph.input if len(shapes[v.name]) > 1), default=1)
    feed = {}
    for value in graph.input:
        dims = shapes[value.name]
        kind = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        data: np.ndarray
        if value.name in flags or kind == np.bool_:
            data = _mask(dims, inverted=trial == 1)
        elif rows := _table_rows(graph, value.name, shapes):
            data = rng.integers(0, rows, dims)
        elif kind.kind == "f":
            data = rng.uniform(0.1, 1, dims) if tame else rng.standard_normal(dims)
        elif tame:
            data = np.ones(dims)
        elif kind.itemsize == 1:  # an image, or a tensor that is already quantized
            data = rng.integers(0, 256, dims)
        elif len(dims) < 2:  # most likely the length of another input
            data = np.full(dims, length - length // 4)
        else:
            data = _mask(dims, inverted=False)
        feed[value.name] = np.asarray(data).astype(kind)
    return feed


def _mask(dims: list[int], inverted: bool) -> np.ndarray:
    """Ones, then a quarter of padding. Some models mark the padding instead."""
    width = dims[-1] if dims else 1
    row = np.arange(width) < width - width // 4
    return np.broadcast_to(row ^ inverted, dims or [1]).reshape(dims)


def _table_rows(graph: onnx.GraphProto, name: str, shapes: dict[str, list[int]]) -> int:
    """The rows of the smallest table that this input is an index into, or 0."""
    aliases, rows = {name}, []
    for node in graph.node:
        if node.op_type in _KEEPS_VALUES and node.input[0] in aliases:
            aliases.update(node.output)
        elif not (node.input and shapes.get(node.input[0])):
            continue
        elif node.op_type in ("Gather", "GatherElements", "ScatterElements") and node.input[1] in aliases:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            rows.append(shapes[node.input[0]][axis])
        elif node.op_type in ("GatherND", "ScatterND") and node.input[1] in aliases:
            start = next((attribute.i for attribute in node.attribute if attribute.name == "batch_dims"), 0)
            rows += shapes[node.input[0]][start : start + shapes[node.input[1]][-1]]
    return min(rows, default=0)

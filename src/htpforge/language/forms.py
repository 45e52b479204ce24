"""One decoder, float or quantized, with another number of rows, or cut between its layers."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from htpforge.language.settings import Settings
from htpforge.model.arrays import Feed, unload_maps
from htpforge.model.regions import extract

# Genie knows these names.
TOKENS, MASK, LOGITS = "input_ids", "attention_mask", "logits"
ANGLES = "position_ids_cos", "position_ids_sin"
MASKED = -1000
"""Added to the scores that a row must not see."""


def hidden(layer: int) -> str:
    """The stream before a layer."""
    return f"hidden_{layer}"


def cache(layer: int, side: str) -> tuple[str, str]:
    return f"past_key_{layer}_{side}", f"past_value_{layer}_{side}"


def graph_name(settings: Settings, rows: int, part: int, parts: int) -> str:
    return f"{'prompt' if rows > 1 else 'token'}_ar{rows}_cl{settings.context_length}_{part}_of_{parts}"


def with_rows(
    model: onnx.ModelProto, settings: Settings, rows: int, past: int | None = None
) -> onnx.ModelProto:
    """A copy for so many tokens at once. By default the cache has the rest of the context."""
    s, result = settings, onnx.ModelProto()
    past = s.context_length - rows if past is None else past
    shapes = {TOKENS: [1, rows], MASK: [1, 1, rows, past + rows]} | {
        name: [1, 1, rows, s.head // 2] for name in ANGLES
    }
    for layer in range(s.layers):
        keys, values = cache(layer, "in")
        shapes |= {keys: [s.kv_heads, 1, s.head, past], values: [s.kv_heads, 1, past, s.head]}
    result.CopyFrom(model)
    result.graph.ClearField("value_info")
    for info in result.graph.output:
        info.ClearField("type")
    for info in result.graph.input:
        kind = onnx.TensorProto.INT32 if info.name == TOKENS else onnx.TensorProto.FLOAT
        info.type.CopyFrom(helper.make_tensor_type_proto(kind, shapes.get(info.name, [1, rows, s.width])))
    return onnx.shape_inference.infer_shapes(result, strict_mode=True)


def between(model: onnx.ModelProto, settings: Settings, start: int, end: int) -> onnx.ModelProto:
    """These blocks, where the embedding is block -1 and the head the one after the last layer.

    The stream is its first input and its first output.
    """
    layers = range(max(start, 0), min(end, settings.layers))
    inputs, outputs = ([name for layer in layers for name in cache(layer, side)] for side in ("in", "out"))
    first, last = TOKENS if start < 0 else hidden(start), LOGITS if end > settings.layers else hidden(end)
    return extract(model, [first, MASK, *ANGLES, *inputs], [last, *outputs])


def blocks(model: onnx.ModelProto, settings: Settings, length: int) -> Iterator[onnx.ModelProto]:
    """Each by itself, for a window of so many tokens at once, which needs no cache."""
    for start in range(-1, settings.layers + 1):
        yield with_rows(between(model, settings, start, start + 1), settings, length, 0)
        unload_maps()


def part_of(model: onnx.ModelProto, settings: Settings, part: int, parts: int) -> onnx.ModelProto:
    """An even share of the layers. The first has the embedding too, and the last the head."""
    cuts = [-1, *(math.ceil(settings.layers * cut / parts) for cut in range(1, parts)), settings.layers + 1]
    return between(model, settings, cuts[part - 1], cuts[part])


def positions(settings: Settings, start: int, rows: int, past: int) -> Feed:
    """The mask and the angles for the rows from `start` on.

    The cache holds what came before, from its front.
    """
    speeds = settings.theta ** -(np.arange(0, settings.head, 2) / settings.head)
    if scaling := settings.rope_scaling:
        turns, low = (
            scaling["original_max_position_embeddings"] * speeds / (2 * np.pi),
            scaling["low_freq_factor"],
        )
        kept = np.clip((turns - low) / (scaling["high_freq_factor"] - low), 0, 1)
        speeds *= kept + (1 - kept) / scaling["factor"]
    angles = np.outer(np.arange(start, start + rows), speeds)
    seen = np.hstack([np.tile(np.arange(past) < start, (rows, 1)), np.tri(rows, dtype=bool)])
    found = {MASK: np.where(seen, 0, MASKED), ANGLES[0]: np.cos(angles), ANGLES[1]: np.sin(angles)}
    return {name: values.astype(np.float32)[None, None] for name, values in found.items()}


def window_feeds(block: onnx.ModelProto, settings: Settings, streams: list[np.ndarray]) -> Iterator[Feed]:
    """For one of `blocks`."""
    known, (first, *others) = positions(settings, 0, streams[0].shape[1], 0), block.graph.input
    shapes = {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in others}
    fixed = {
        name: known[name] if name in known else np.zeros(shape, np.float32) for name, shape in shapes.items()
    }
    return ({first.name: stream, **fixed} for stream in streams)

"""Telling a model's task from its inference.yml, or from its last ops and its outputs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from htpforge.errors import UserError
from htpforge.evaluation import settings
from htpforge.evaluation.classification import is_scores
from htpforge.evaluation.detection_heads import find_head
from htpforge.evaluation.speech import HOP
from htpforge.evaluation.text_recognition import characters_for
from htpforge.model.arrays import Feed
from htpforge.model.weights import is_mapped
from htpforge.runtime import cpu_session
from htpforge.starter.model import Model, Shape

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_TEXT_LINE = {"resize": "pad", "color": "BGR", "mean": 0.5, "std": 0.5}
_PAGE = {"resize": "stretch", "color": "BGR", **_IMAGENET}
_YOLO = {"resize": "letterbox", "color": "RGB", "mean": 0, "std": 1}
_HEADS = {"detr": {"resize": "stretch", "color": "RGB", **_IMAGENET}} | dict.fromkeys(
    ("rt_detr", "ppyoloe"), _YOLO | {"resize": "stretch"}
)
_PASSED = (
    "Identity",
    "Reshape",
    "Squeeze",
    "Flatten",
    "Cast",
    "Add",
    "Mul",
    "QuantizeLinear",
    "DequantizeLinear",
)
_FEWEST_BOXES = 100


@dataclass(frozen=True)
class Guess:
    task: str = ""
    preprocess: Mapping[str, Any] | None = None  # What models of its kind are trained with.
    dictionary: Path | None = None
    postprocess: Mapping[str, Any] = field(default_factory=dict)
    is_sure: bool = True  # If not, the SQNR gate stays.
    classes: int = 0


def guess_task(model: Model, shapes: Mapping[str, Shape]) -> Guess:
    outputs = _outputs(model.onnx, shapes) if model.onnx else {}
    task = settings.task_of(model.config)
    if not model.onnx or not outputs:
        return Guess(task or "")
    first = next(iter(outputs.values()))
    ends = list(_last_ops(model.onnx.graph))
    last = next((op for op in ends if op not in _PASSED), "")
    image = next((shape for shape in shapes.values() if len(shape) == 4), None)
    is_line = bool(image and image[1] <= 3 and image[2] <= 64 and image[3] >= 2 * image[2])
    is_alone = len(outputs) == 1 and first.dtype.kind == "f"

    if task == "text_recognition" or (not task and is_alone and is_line and first.ndim == 3):
        found = _dictionary(model, lambda names: bool(characters_for(names, first.shape[-1])))
        return Guess("text_recognition", _TEXT_LINE, found, is_sure=bool(task or found or last == "Softmax"))
    is_wave = is_alone and first.size == max(first.shape, default=0) >= HOP
    if not task and is_wave and _is_vocoder(model.onnx.graph, ends):
        return Guess("speech")
    is_map = is_alone and first.ndim == 4 and first.shape[1] == 1
    if task == "text_detection" or (not task and is_map and last == "Sigmoid" and "ConvTranspose" in ends):
        given = {} if model.is_paddle else settings.settings_of(model.config, "text_detection")
        return Guess("text_detection", _PAGE, postprocess=given)
    if task or (
        is_alone and first.ndim > 1 and is_scores(first[:1]) and last in ("Softmax", "Gemm", "MatMul")
    ):
        count = first[0].size
        found = _dictionary(model, lambda names: len(list(filter(str.strip, names))) == count)
        usual = _TEXT_LINE if is_line and model.is_paddle else None
        return Guess("classification", usual, found, is_sure=bool(task or last == "Softmax"), classes=count)
    head = find_head(outputs, None, 0) if image else None
    if head and len(head.table(outputs)[0]) >= _FEWEST_BOXES:
        found = _dictionary(model, lambda names: len(list(filter(str.strip, names))) == head.classes)
        return Guess("object_detection", _HEADS.get(head.kind, _YOLO), found, {"head": head.kind})
    if first.ndim in (2, 3) and last in ("LayerNormalization", "LpNormalization", "Div"):
        return Guess("embedding", is_sure=len(outputs) == 1)
    return Guess()


def _is_vocoder(graph: onnx.GraphProto, ends: list[str]) -> bool:
    """It ends in Conv and Tanh, or it upsamples what it makes of tokens, as before an inverse STFT."""
    if "Conv" in ends and next(op for op in ends if op not in (*_PASSED, "Unsqueeze")) == "Tanh":
        return True
    types = {
        value.type.tensor_type.elem_type for value in graph.input if value.type.tensor_type.shape.dim[1:]
    }
    takes_tokens = bool(types & {onnx.TensorProto.INT32, onnx.TensorProto.INT64})
    return takes_tokens and any(node.op_type == "ConvTranspose" for node in graph.node)


def _outputs(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> Feed:
    """Empty if it cannot be run quickly. The build will say what is wrong with it."""
    if any(map(is_mapped, model.graph.initializer)):
        return {}
    generator = np.random.default_rng(0)
    with contextlib.suppress(Exception):  # ONNX Runtime's exceptions have no common base.
        feed = {}
        for value in (value for value in model.graph.input if value.name in shapes):
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
            feed[value.name] = (generator.random(shapes[value.name]) + (dtype.kind != "f")).astype(dtype)
        return dict(
            zip((v.name for v in model.graph.output), cpu_session(model).run(None, feed), strict=True)
        )
    return {}


def _last_ops(graph: onnx.GraphProto) -> Iterator[str]:
    """The few that lead to the first output, from the last one back."""
    constants = {node.output[0] for node in graph.node if node.op_type == "Constant"}
    makers = {name: node for node in graph.node for name in node.output if name not in constants}
    node = makers.get(graph.output[0].name)
    for _ in range(8):
        if node:
            yield node.op_type
            node = next((makers[name] for name in node.input if name in makers), None)


def _dictionary(model: Model, fits: Callable[[list[str]], bool]) -> Path | None:
    """The one file beside the model that fits it. None is needed where convert passes on an inference.yml."""
    if settings.names_of(model.config, {}):
        return None if model.is_paddle else model.config_file
    found = []
    for file in sorted(model.graph.parent.glob("*.[tT][xX][tT]")) if model.graph else ():
        with contextlib.suppress(UserError, OSError):
            if os.path.getsize(file) < 2**22 and fits(settings.read_dictionary(file)[0] or []):
                found.append(file)
    return found[0] if len(found) == 1 else None

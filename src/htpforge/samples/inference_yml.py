"""Reading PaddleX's `inference.yml` as a `preprocess` map."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from htpforge.errors import UserError
from htpforge.model.metadata import MOST_CONFIG_BYTES

MOST_VALUES, DEEPEST = 200_000, 40  # A recogniser's lists about 20,000 characters.

_FIX = "State `preprocess` in the pipeline, as a map or a Python function."
_NO_EFFECT = {"ToCHWImage", "Permute", "KeepKeys", "ReadImage", "PadStride"}
Steps = dict[str, Any]


def read_file(path: Path) -> bytes:
    """No more of it than it takes to refuse one that is too large."""
    with path.open("rb") as file:
        return file.read(MOST_CONFIG_BYTES + 1)


def parse(text: str | bytes, where: str = "inference.yml") -> Any:
    import yaml

    if len(text) > MOST_CONFIG_BYTES:
        raise UserError(f"{where}: it is larger than the limit of {MOST_CONFIG_BYTES >> 20} MiB.", _FIX)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_size(yaml.parse(text, loader), where)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where}: it is not valid YAML: {' '.join(str(error).split())}.", _FIX) from None


def _check_size(events: Iterable[Any], where: str) -> None:
    """Aliases count as what they stand for."""
    import yaml

    count, opened, sizes = 0, [], {}
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MOST_VALUES or len(opened) > DEEPEST:
            raise UserError(
                f"{where}: it is past the limit of {MOST_VALUES:,} values or {DEEPEST} levels.", _FIX
            )


def read_preprocess(text: str | bytes, where: str = "inference.yml") -> Steps:
    """The target size is left out: the model's static shape decides it."""
    document = parse(text, where)
    steps: Steps = {"resize": "stretch", "color": "RGB", "scale": 1.0, "antialias": False}
    for name, arguments in _operations(document, where):
        if name in _NO_EFFECT or name.endswith("LabelEncode"):
            continue
        if name not in _STEPS:
            raise UserError(f"{where}: the preprocessing step {name} is not supported.", _FIX)
        try:
            steps |= _STEPS[name](arguments or {}, steps)
        except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"{where}: the step {name} cannot be read: {error}.", _FIX) from None
    steps.pop("short_side", None)
    return steps


def _operations(document: Any, where: str) -> list[tuple[str, Any]]:
    try:
        if "Preprocess" in document:  # PaddleDetection's spelling
            found = [(str(step["type"]), step) for step in document["Preprocess"]]
        else:
            listed = document["PreProcess"]["transform_ops"]
            found = [(str(name), value) for step in listed for name, value in step.items()]
    except (AttributeError, KeyError, TypeError):
        found = []
    if not found:
        raise UserError(f"{where}: it lists no steps under PreProcess.transform_ops.", _FIX)
    return found


def _number(value: Any) -> float:
    """Paddle evaluates strings such as `1./255.`; here only a quotient of two numbers is read."""
    if not isinstance(value, str):
        return float(value)
    if not (match := re.fullmatch(r"\s*([\d.eE+-]+)\s*(?:/\s*([\d.eE+-]+)\s*)?", value)):
        raise ValueError(f"{value!r} is not a number or a quotient of two")
    return float(match[1]) / float(match[2] or 1)


def _decode(arguments: Steps, _: Steps) -> Steps:
    color = arguments.get("img_mode", "RGB" if arguments.get("to_rgb", True) else "BGR")
    if color not in ("RGB", "BGR"):
        raise ValueError(f"img_mode {color} is not supported")
    return {"color": color}


def _normalize(arguments: Steps, _: Steps) -> Steps:
    steps: Steps = {
        "scale": _number(arguments.get("scale") or (1 / 255 if arguments.get("is_scale", True) else 1))
    }
    if arguments.get("norm_type") != "none":
        steps["mean"] = [_number(value) for value in arguments.get("mean") or (0.485, 0.456, 0.406)]
        steps["std"] = [_number(value) for value in arguments.get("std") or (0.229, 0.224, 0.225)]
        if 0 in steps["std"]:
            raise ValueError("std is 0")
    return steps


def _resize(arguments: Steps, _: Steps) -> Steps:
    if arguments.get("resize_short"):
        return {"resize": "crop", "short_side": _number(arguments["resize_short"])}
    return {"resize": "fit" if arguments.get("keep_ratio") else "stretch"}


def _crop(arguments: Steps, before: Steps) -> Steps:
    if "short_side" not in before:
        raise ValueError("a crop is only supported after a resize with resize_short")
    fraction = _number(arguments["size"]) / before["short_side"]
    if not 0 < fraction <= 1:
        raise ValueError("the crop is larger than the image")
    return {"crop_fraction": fraction}


def _text_line(*_: Steps) -> Steps:
    return {"resize": "pad", "scale": 1 / 255, "mean": 0.5, "std": 0.5}


_STEPS: dict[str, Callable[[Steps, Steps], Steps]] = {
    "DecodeImage": _decode,
    "NormalizeImage": _normalize,
    "Resize": _resize,
    "ResizeImage": _resize,
    "DetResizeForTest": lambda *_: {"resize": "stretch"},
    "CropImage": _crop,
    "RecResizeImg": _text_line,
    "ClsResizeImg": _text_line,
}

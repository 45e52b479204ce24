"""What a model brings along about its task: an inference.yml, or ONNX metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from htpforge.api import OptionError
from htpforge.errors import UserError
from htpforge.evaluation.text_detection import DEFAULTS
from htpforge.samples.inference_yml import parse, read_file
from htpforge.samples.label_files import read_text

_TASKS = {"CTCLabelDecode": "text_recognition", "DBPostProcess": "text_detection", "Topk": "classification"}
_NAMES = ("character_dict", "label_list")


def post_process(config: Any) -> dict[str, Any]:
    """An inference.yml's `PostProcess`, flat and with its `name`, whichever way it is written."""
    found = config.get("PostProcess") if isinstance(config, dict) else None
    found = found if isinstance(found, dict) else {}
    for name, inner in found.items():
        if isinstance(inner, dict):
            return {"name": name, **found, **inner}
    return found


def task_of(config: Any) -> str | None:
    return _TASKS.get(str(post_process(config).get("name")))


def settings_of(config: Any, task: str) -> dict[str, Any]:
    found = post_process(config)
    if task == "text_detection" and found.get("box_type", "quad") != "quad":
        raise UserError(
            f"inference.yml: box_type {found['box_type']} is not supported.", "Use `task: file.py:name`."
        )
    if task.startswith("text_") and found.get("name") and task_of(config) != task:
        raise OptionError(
            "task",
            f"the model's inference.yml decodes with {found['name']}, which task: {task} does not do.",
            "Choose another task, or score it with your own function: `task: file.py:name`.",
        )
    settings = {}
    for name in found.keys() & DEFAULTS.keys():
        try:
            settings[name] = type(DEFAULTS[name])(found[name])
        except (TypeError, ValueError):
            raise UserError(f"inference.yml: {name} is {found[name]!r}.", "Write a number.") from None
    return settings


def names_of(config: Any, metadata: Mapping[str, str]) -> list[str] | None:
    """RapidOCR's models carry a `character` list, and those of Ultralytics their `names`."""
    places = [post_process(config), config if isinstance(config, dict) else {}]
    listed = next((place[key] for place in places for key in _NAMES if place.get(key)), None)
    if isinstance(listed, list):
        return ["" if name is None else str(name) for name in listed]
    if "character" in metadata:
        return metadata["character"].splitlines()
    if metadata.get("names", "").startswith("{0:"):
        return list(map(str, parse(metadata["names"], "the model's `names`").values()))
    return None


def read_dictionary(path: Path) -> tuple[list[str] | None, Any]:
    """The names in a file with one a line, or in an inference.yml, which is then given too."""
    if not path.is_file():
        raise OptionError("dictionary", f"{path} is no file.", "Give a file with one name a line.")
    if path.suffix.lower() in (".yml", ".yaml"):
        config = parse(read_file(path), str(path))
        return names_of(config, {}), config
    return read_text(path).removesuffix("\n").split("\n"), None

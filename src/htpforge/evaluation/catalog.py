"""The tasks by name, and the checks of their options. Planning imports this, so it loads no library."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from htpforge.api import OptionError
from htpforge.errors import UserError, did_you_mean

DEFAULT_MAX_DROP = 0.01
TASK_OPTIONS = ("task", "max_drop", "dictionary", "postprocess")


class Kind(NamedTuple):
    settings: tuple[str, ...]  # Its keys in `postprocess`.
    takes_dictionary: bool = True
    packages: Mapping[str, str] = {}  # Module -> the distributions that may bring it.
    extra: str = ""


_OPENCV = "opencv-python-headless opencv-python opencv-contrib-python opencv-contrib-python-headless"
TASKS = {
    "classification": Kind(("output",)),
    "text_recognition": Kind(("output", "ignore_space"), packages={"polyleven": "polyleven"}),
    "text_detection": Kind(
        ("output", "resize", "thresh", "box_thresh", "unclip_ratio", "max_candidates", "use_dilation",
         "score_mode"),
        takes_dictionary=False,
        packages={"cv2": _OPENCV, "pyclipper": "pyclipper", "shapely": "shapely"},
        extra="ocr",
    ),
    "object_detection": Kind(("head", "resize", "nms_iou"), packages={"pycocotools": "pycocotools"}),
    "embedding": Kind(("output", "pooling", "mask"), takes_dictionary=False),
    "speech": Kind(("output", "sample_rate"), takes_dictionary=False),
    "language_model": Kind((), takes_dictionary=False),  # verify/language.py scores it.
}  # fmt: skip
_FUNCTION = Kind((), takes_dictionary=False)


def library(name: str) -> ModuleType:
    """Imported by name, so that only the keys of tasks that use it hold its version; see `versions`."""
    return importlib.import_module(name)


def versions(options: Mapping[str, Any]) -> dict[str, str]:
    """Of the libraries that the task's metrics come from."""
    kind = TASKS.get(options.get("task", ""), _FUNCTION)
    found: dict[str, str] = {}
    for module, distributions in kind.packages.items():
        from importlib.metadata import distributions as installed

        here = {name: each.version for name in distributions.split() for each in installed(name=name)}
        if not here:
            wanted = f"'htpforge[{kind.extra}]'" if kind.extra else distributions
            raise UserError(
                f"task: {options['task']} needs {module}, which is not installed.",
                f"Run `pip install {wanted}`.",
            )
        found |= here
    return found


def check_task(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with the task's name in its plain spelling, and with the default of `max_drop`."""
    if "task" not in options:
        for name in filter(options.__contains__, TASK_OPTIONS):
            raise OptionError(name, f"{name} has no task to apply to.", f"Add `task`: {', '.join(TASKS)}.")
        return dict(options)
    task = options["task"]
    if ".py:" not in task:
        task = task.strip().lower().replace("-", "_").replace(" ", "_")
        if task not in TASKS:
            fix = f"{did_you_mean(task, TASKS)} The tasks are {', '.join(TASKS)}, or FILE.py:FUNCTION."
            raise OptionError("task", f"there is no task {options['task']}.", fix.strip())
    kind = TASKS.get(task, _FUNCTION)
    if "dictionary" in options and not kind.takes_dictionary:
        raise OptionError("dictionary", f"task: {task} takes no dictionary.", "Remove it.")
    for name in sorted(options.get("postprocess", {}).keys() - set(kind.settings)):
        fix = f"It takes {', '.join(kind.settings)}." if kind.settings else "Remove `postprocess`."
        raise OptionError(f"postprocess.{name}", f"task: {task} has no setting {name}.", fix)
    if task in TASKS and options.get("max_drop", 0) > 1:
        drop = options["max_drop"]
        fix = f"For {drop:g} points, write {drop / 100:g}."
        raise OptionError("max_drop", f"max_drop is a fraction, so {drop:g} lets anything pass.", fix)
    return {**options, "task": task, "max_drop": options.get("max_drop", DEFAULT_MAX_DROP)}

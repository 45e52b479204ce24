"""What verify hands to the app's team: each graph's golden pair, and how to read its outputs."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.api import Progress
from htpforge.errors import UserError
from htpforge.evaluation import settings
from htpforge.graph.feeds import make_feed
from htpforge.model.arrays import Feed
from htpforge.model.io import load_graph
from htpforge.model.metadata import INFERENCE_YML
from htpforge.model.ops import RANDOM
from htpforge.qnn.compile.context import Info, models_in
from htpforge.runners.base import encode
from htpforge.runners.choice import open_runner
from htpforge.runners.emulator import Emulator
from htpforge.runners.golden import made_up
from htpforge.runners.whole import as_stored
from htpforge.samples.inference_yml import parse
from htpforge.samples.store import read_samples
from htpforge.verify.accuracy import Reference

VERSION = 1
INDEX = "app.json"


def _new_index(folder: Path) -> dict[str, Any]:
    folder.mkdir()
    return {"version": VERSION, "golden": {}, "wholes": {}, "postprocess": {}}


def _saved(folder: Path, data: bytes, ending: str) -> str:
    """Files are named after their content, so that binaries share those that are equal."""
    (folder / (name := hashlib.sha256(data).hexdigest()[:16] + ending)).write_bytes(data)
    return name


def _pair(folder: Path, inputs: Feed, outputs: Feed, kind: str) -> dict[str, Any]:
    def described(values: np.ndarray) -> dict[str, Any]:
        return {
            "file": _saved(folder, values.tobytes(), ".raw"),
            "dtype": values.dtype.name,
            "shape": values.shape,
        }

    sides = {"inputs": inputs, "outputs": outputs}
    return {"input": kind} | {key: {n: described(x) for n, x in side.items()} for key, side in sides.items()}


def write_for_genie(
    folder: Path, parts: Sequence[tuple[Path, Info]], sdk: str | None, progress: Progress
) -> None:
    """The golden pairs of a language model's binaries."""
    index = _new_index(folder)
    for number, (binary, info) in enumerate(parts):
        progress("making golden pairs", number, len(parts))
        with Emulator(binary, info | {"graphs": list(map(as_stored, info["graphs"]))}, sdk=sdk) as emulator:
            for graph in info["graphs"]:
                outputs = next(emulator.run(graph["name"], [feed := made_up(graph)]))
                index["golden"][graph["name"]] = _pair(folder, feed, outputs, "made_up")
    (folder / INDEX).write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")


def write_for_app(
    folder: Path,
    binary: Path,
    info: Info,
    reference_for: Callable[[Mapping[str, str]], Reference],
    options: Mapping[str, Any],
    accuracy: Mapping[str, Any],
) -> None:
    saved, pair, index = partial(_saved, folder), partial(_pair, folder), _new_index(folder)
    is_real, models = options.get("golden") == "sample", models_in(info)
    stored = info | {"graphs": list(map(as_stored, info["graphs"]))}
    with Emulator(binary, stored, sdk=options.get("sdk")) as emulator:
        for graph in info["graphs"]:
            feed, kind = made_up(graph), "made_up"
            if is_real and graph in models:
                sample = read_samples(reference_for(graph["axes"]).samples).holdout[0]
                data = {
                    port["name"]: np.frombuffer(encode(port, sample), port["dtype"])
                    for port in graph["inputs"]
                }
                feed, kind = {name: data[name].reshape(x.shape) for name, x in feed.items()}, "sample"
            index["golden"][graph["name"]] = pair(feed, next(emulator.run(graph["name"], [feed])), kind)
    for model, measured in zip(models, accuracy["graphs"], strict=True):
        reference = reference_for(model["axes"])
        static = load_graph(reference.model)
        if "cpu" in model and not any(node.op_type in RANDOM for node in static.graph.node):
            try:
                feed = (
                    read_samples(reference.samples).holdout[0]
                    if is_real
                    else make_feed(static, (), 0, tame=True)
                )
                with open_runner(binary, info, sdk=options.get("sdk")) as runner:
                    outputs = next(runner.run(model["name"], [feed]))
                index["wholes"][model["name"]] = pair(feed, outputs, "sample" if is_real else "made_up")
            except (UserError, KeyError):
                print("The whole model takes no made-up input, so only its graphs have golden pairs.")
        metadata = {entry.key: entry.value for entry in static.metadata_props}
        steps, names = _post_processing(metadata, options, measured["task"])
        steps |= (
            {"dictionary": saved("".join(f"{name}\n" for name in names).encode(), ".txt")} if names else {}
        )
        index["postprocess"] |= dict.fromkeys(model.get("graphs", [model["name"]]), steps) if steps else {}
    (folder / INDEX).write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")


def _post_processing(
    metadata: Mapping[str, str], options: Mapping[str, Any], task: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[str] | None]:
    """The task and its settings, as verify used them or else as the model has them; and the dictionary."""
    names, config = (
        settings.read_dictionary(options["dictionary"]) if "dictionary" in options else (None, None)
    )
    try:
        config = config or parse(metadata.get(INFERENCE_YML, ""))
        names, own = names or settings.names_of(config, metadata), settings.task_of(config)
        given = {"task": own, "settings": settings.settings_of(config, own)} if own else {}
    except UserError:  # Nothing needed that file.
        given = {}
    steps = {"task": task["name"], "settings": task["settings"]} if task else given
    return json.loads(json.dumps(steps, sort_keys=True)), names

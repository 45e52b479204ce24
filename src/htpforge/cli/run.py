"""`htpforge run BINARY INPUT`: one sample through a context binary, on the emulator."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import yaml

from htpforge.errors import UserError
from htpforge.qnn.compile.context import find_graph, info_for
from htpforge.runners.choice import open_runner
from htpforge.samples import images
from htpforge.samples.inputs import ModelInput
from htpforge.samples.reader import Reader
from htpforge.schemas import load
from htpforge.verify.previews import summary

_PREPROCESS_FIX = (
    "Add --preprocess with an inference.yml, or a map such as '{color: BGR, mean: 0.5, std: 0.5}'."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("binary", type=Path, help="a context binary")
    parser.add_argument("input", type=Path, help="an image, or a .npy, .npz or .raw file")
    parser.add_argument("--graph", help="which graph or variant, if the binary has several")
    parser.add_argument(
        "--preprocess", help="an inference.yml or a YAML map; by default, as the binary was verified"
    )
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="write the outputs here")
    parser.add_argument("--sdk", type=Path, help="emulate with this SDK folder's libraries")


def run(args: argparse.Namespace) -> None:
    args.input.stat()  # A missing input is reported before the slow part.
    info = info_for(args.binary, args.sdk)
    graph = find_graph(info, args.graph, whole=True)
    inputs = [_model_input(port["source"]) for port in graph["inputs"]]
    preprocess = None
    if args.input.suffix.lower() in images.ENDINGS:
        preprocess = (
            _parse(args.preprocess) if args.preprocess else _recorded(args.binary, info, graph["name"])
        )
    feed = Reader(inputs, preprocess).read(args.input, str(args.input))
    with open_runner(args.binary, info, sdk=args.sdk) as emulator:
        outputs: dict[str, Any] = next(emulator.run(graph["name"], [feed]))
    for name, values in outputs.items():
        print(f"{name}  {values.dtype} {list(values.shape)}  {summary(values)}")
    if args.save:
        np.savez(args.save, **outputs)


def _model_input(source: Mapping[str, Any]) -> ModelInput:
    moved = source["permutation"] != sorted(source["permutation"])
    return ModelInput(source["name"], np.dtype(source["dtype"]), tuple(source["shape"]), channel_first=moved)


def _parse(text: str) -> Mapping[str, Any] | Path:
    if text.endswith((".yml", ".yaml")):
        return Path(text)
    try:
        steps = yaml.safe_load(text)
        jsonschema.validate(steps, load("stages/samples")["properties"]["preprocess"] | {"type": "object"})
    except (yaml.YAMLError, jsonschema.ValidationError) as error:
        raise UserError(f"--preprocess: {str(error).splitlines()[0]}.", _PREPROCESS_FIX) from None
    return steps


def _recorded(binary: Path, info: Mapping[str, Any], graph: str) -> Mapping[str, Any]:
    """The image steps in this very binary's accuracy.json."""
    for path in _accuracy_files(binary.resolve()):
        try:
            accuracy = json.loads(path.read_bytes())
            steps = {entry["name"]: entry["preprocess"] for entry in accuracy["graphs"]}[graph]
            if accuracy["context_sha256"] == info["sha256"] and "resize" in steps:
                return steps
        except (OSError, ValueError, KeyError, TypeError):
            continue
    raise UserError(f"{binary}: nothing near it says how to prepare an image.", _PREPROCESS_FIX)


def _accuracy_files(binary: Path) -> Iterator[Path]:
    """Beside the binary in a bundle, and under another stage in artifacts/."""
    yield binary.with_name("accuracy.json")
    for folder in binary.parents[:3]:
        if folder.name == "artifacts":
            yield from sorted([*folder.glob("*/accuracy.json"), *folder.glob("*/*/accuracy.json")])

"""Finding the samples in what the user gave, and reading each in the way that its kind asks for."""

import inspect
import os
import traceback
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.errors import UserError
from htpforge.functions import function_file, function_name
from htpforge.model.arrays import Feed
from htpforge.model.metadata import INFERENCE_YML
from htpforge.samples import arrays, images, inference_yml, input_list
from htpforge.samples.inputs import ModelInput, make_feed, model_inputs
from htpforge.sources.lfs import refuse_lfs_pointer
from htpforge.sources.receipt import sha256_of

_ARRAY_ENDINGS = {".npy", ".npz", ".raw"}
_UNREAD_IMAGE_ENDINGS = {".heic", ".heif", ".avif", ".jp2", ".jxl"}
SAMPLE_ENDINGS = images.ENDINGS | _ARRAY_ENDINGS | _UNREAD_IMAGE_ENDINGS
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Sample:
    name: str  # relative to the user's folder
    load: Callable[[], Feed]
    file: Path | None = None  # For a line of an input list, its first file as written.
    listed: bool = False


@dataclass
class Reader:
    """`preprocess` is a map of steps, an inference.yml's path, a function, or None for the model's own."""

    inputs: Sequence[ModelInput]
    preprocess: Mapping[str, Any] | Path | Callable[..., Any] | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    raw_layout: str = "channel_last"
    raw_dtype: str = "float32"
    record: dict[str, Any] | None = field(default=None, init=False)  # what was done to the files read so far
    has_read_raw: bool = field(default=False, init=False)

    @classmethod
    def for_model(
        cls, path: Path, preprocess: Any = None, raw_layout: str = "channel_last", raw_dtype: str = "float32"
    ) -> "Reader":
        """A reader for the static ONNX model at `path`."""
        from htpforge.model.io import load_graph

        model = load_graph(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        return cls(model_inputs(model), preprocess, metadata, raw_layout, raw_dtype)

    def find(self, data: Path, shown_as: Path | None = None) -> list[Sample]:
        """The samples in a folder, an input list or one file, in the order of their names."""
        shown = shown_as or data
        if not data.exists():
            raise UserError(f"{shown}: there is no such file or folder.", "Check the path.")
        if not callable(self.preprocess) and (listing := input_list.find_input_list(data)):
            lines = input_list.read_lines(listing)
            found = [
                Sample(
                    f"{listing.name}:{x.number}",
                    partial(self._read_line, listing, x, data, shown),
                    Path(x.joined[0][1]),
                    listed=True,
                )
                for x in lines
            ]
        else:
            files = visible_files(data) if data.is_dir() else {data.name: data}
            found = [
                Sample(name, partial(self.read, path, str(shown / name if data.is_dir() else shown)), path)
                for name, path in sorted(files.items())
                if self._is_sample(path, name)
            ]
        if not found:
            raise UserError(
                f"{shown}: it holds no samples.",
                "Add images, .npy or .npz files, or an input_list.txt with .raw files.",
            )
        return found

    def _is_sample(self, path: Path, name: str) -> bool:
        if callable(self.preprocess) or path.suffix.lower() in SAMPLE_ENDINGS:
            return True
        print(f"Skipped {name}: it is no image or array.")
        return False

    def read(self, path: Path, source: str) -> Feed:
        ending = path.suffix.lower()
        refuse_lfs_pointer(path, source)
        found: object
        if callable(self.preprocess):
            found = self._call(self.preprocess, path, source)
        elif ending == ".raw":
            found = self._read_raw(path, source, self.inputs[0])
        elif ending in _ARRAY_ENDINGS:
            found = arrays.load_numpy(path, source)
        else:
            found = images.load_image(path, source, self._steps, self.inputs[0].dtype)
        return make_feed(source, found, self.inputs)

    @cached_property
    def _steps(self) -> images.Preprocess:
        if len(self.inputs) != 1:
            raise UserError(
                f"The samples are images, but the model has {len(self.inputs)} inputs.",
                "Give .npz files, or a Python function as `preprocess` that returns an array for each input.",
            )
        origin = "inference.yml"
        if isinstance(self.preprocess, Mapping):
            options, origin = self.preprocess, "pipeline"
        elif isinstance(self.preprocess, Path):
            options = inference_yml.read_preprocess(
                inference_yml.read_file(self.preprocess), str(self.preprocess)
            )
        elif INFERENCE_YML in self.metadata:
            options = inference_yml.read_preprocess(self.metadata[INFERENCE_YML])
        else:
            raise UserError(
                "The samples are images, but the model has no inference.yml to say how to prepare them.",
                "State it under `with`, as the model was trained. For example:\n"
                "  preprocess: {resize: stretch, color: RGB, mean: 0.5, std: 0.5}",
            )
        steps = images.resolve(options, self.inputs[0])
        self.record = {"from": origin, **steps.record()}
        return steps

    def _call(self, function: Callable[..., Any], path: Path, source: str) -> object:
        file = function_file(function)
        name = f"{file.name}:{function_name(function)}" if file else function_name(function)
        self.record = self.record or {
            "from": "function",
            "function": name,
            "sha256": file and sha256_of(file),
        }
        shapes = {wanted.name: wanted.shape for wanted in self.inputs}
        wants_shapes = "shapes" in inspect.signature(function).parameters
        try:
            return function(path, shapes=shapes) if wants_shapes else function(path)
        except Exception as error:
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file]
            place = f" at line {lines[-1]}" if lines else ""
            raise UserError(
                f"{source}: {name} failed{place} with {type(error).__name__}: {error}",
                "Mend the function or remove the file. It is called as f(path) or f(path, shapes).",
            ) from None

    def _read_raw(self, path: Path, source: str, wanted: ModelInput) -> np.ndarray:
        refuse_lfs_pointer(path, source)
        self.has_read_raw = True
        self.record = self.record or {
            "from": "raw",
            "raw_layout": self.raw_layout,
            "raw_dtype": self.raw_dtype,
        }
        return arrays.load_raw(path, source, wanted, layout=self.raw_layout, dtype=self.raw_dtype)

    def _read_line(self, listing: Path, line: input_list.Line, data: Path, shown: Path) -> Feed:
        place = f"{shown / listing.relative_to(data)}:{line.number}"
        by_name = {wanted.name: wanted for wanted in self.inputs}
        entries = line.joined if len(line.entries) > len(by_name) == len(line.joined) else line.entries
        names = [name or position for (name, _), position in zip(entries, by_name, strict=False)]
        if len(entries) != len(by_name) or set(names) != set(by_name):
            raise UserError(
                f"{place}: this line does not give each of the model's inputs once: {', '.join(by_name)}.",
                "Write name:=path for each input, with spaces between them.",
            )
        found = {}
        for name, (_, written) in zip(names, entries, strict=True):
            path = next(
                (path for path in input_list.candidates(listing, written, data) if os.path.isfile(path)), None
            )
            if path is None:
                raise UserError(
                    f"{place}: there is no file {written}.", "Give its path relative to the list."
                )
            if data.is_dir() and not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(data)):
                raise UserError(
                    f"{place}: {written} lies outside {data}, so a change to it would go unnoticed.",
                    f"Give {listing} itself as the input.",
                )
            found[name] = self._read_raw(path, f"{place}: {written}", by_name[name])
        return make_feed(place, found, self.inputs)


def visible_files(folder: Path) -> dict[str, Path]:
    """By relative name, composed the same way whichever system saved it."""

    def visible(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _CLUTTER

    found = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [n for n in folders if visible(n) and not here.is_relative_to((here / n).resolve())]
        for path in (Path(parent, name) for name in files if visible(name)):
            name = os.fsencode(path.relative_to(folder).as_posix()).decode("utf-8", "backslashreplace")
            found[unicodedata.normalize("NFC", name)] = path
    return found

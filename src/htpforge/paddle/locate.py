"""Find the files of a Paddle inference model, and tell what is not one. Imports nothing heavy."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from htpforge.errors import UserError
from htpforge.sources.lfs import refuse_lfs_pointer

_GRAPH_ENDINGS = (".json", ".pdmodel")  # The first wins where an export holds both.
_CHECKPOINT_ENDINGS = (".pdparams", ".pdopt", ".pdema", ".pdstates", ".states")
_ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_WANTED = "Give the folder that holds inference.json or inference.pdmodel, with inference.pdiparams."
_EXPORT = (
    "Export it for inference first, with paddle.jit.save or tools/export_model.py in PaddleOCR and "
    "PaddleDetection, or download the inference model."
)


@dataclass(frozen=True)
class ModelFiles:
    """`weights` is where they belong, and may not exist. `config` is PaddleX's inference.yml, if any."""

    graph: Path
    weights: Path
    config: Path | None


@contextmanager
def open_model(path: Path) -> Iterator[ModelFiles]:
    """The model in a folder, in an archive or beside a file. An archive's files last until the block ends."""
    if not is_archive(path):
        yield locate(path)
        return
    from htpforge.sources.archives import unpack

    with tempfile.TemporaryDirectory(prefix="htpforge-paddle-") as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        unpack(path, folder)
        try:
            yield locate(folder)
        except UserError as error:
            error.message = error.message.replace(str(folder), str(path))
            error.fix = error.fix.replace(str(folder), str(path))
            error.args = (error.message, error.fix)
            raise


def locate(path: Path) -> ModelFiles:
    """The one model in a folder or below it, or the model that a file or a prefix belongs to."""
    graph = _graph_in_folder(path) if path.is_dir() else _graph_for_file(path)
    configs = [graph.with_suffix(".yml"), graph.with_name("inference.yml")]
    return ModelFiles(graph, _weights_for(graph), next((c for c in configs if c.is_file()), None))


def related(path: Path) -> list[Path]:
    """The other files that may be read when a model is given as the one file `path`."""
    if is_archive(path):
        return []
    found = [path.with_suffix(ending) for ending in (*_GRAPH_ENDINGS, ".pdiparams", ".yml")]
    found += [path.with_name(name) for name in ("inference.yml", "__params__")]
    return [file for file in dict.fromkeys(found) if file != path]


def is_archive(path: Path) -> bool:
    if not path.is_file() or path.suffix in (*_GRAPH_ENDINGS, ".pdiparams", *_CHECKPOINT_ENDINGS):
        return False
    head = _read(path, 512)
    refuse_stand_ins(path, head)
    return path.name.lower().endswith(_ARCHIVE_ENDINGS) or head[257:262] == b"ustar"


def read_model_file(path: Path) -> bytes:
    data = _read(path)
    refuse_stand_ins(path, data[:512])
    return data


def refuse_stand_ins(path: Path, head: bytes) -> None:
    """Name the things that are often found where a model's file should be."""
    refuse_lfs_pointer(path)
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        raise UserError(f"{path} is a web page, not a model.", "Download it again, from the raw file's URL.")
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise UserError(
            f"{path} is a pickle, such as a training checkpoint, and not an inference model.", _EXPORT
        )


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}.", "Check the file and its permissions."
        ) from None


def _weights_for(graph: Path) -> Path:
    return graph.with_name("__params__") if graph.name == "__model__" else graph.with_suffix(".pdiparams")


def _is_graph(file: Path) -> bool:
    if not file.is_file():
        return False
    if file.suffix == ".json":  # Hub folders hold other JSON, such as config.json.
        return _weights_for(file).exists() or file.stem == "inference" or b'"base_code"' in _read(file, 512)
    return file.suffix == ".pdmodel" or file.name == "__model__"


def _graph_for_file(path: Path) -> Path:
    if not path.exists():
        graphs = [path.with_name(path.name + ending) for ending in _GRAPH_ENDINGS]
        missing = UserError(f"{path} does not exist.", _WANTED)
    elif path.suffix in _CHECKPOINT_ENDINGS:
        raise UserError(f"{path} is a training checkpoint, which has weights but no graph.", _EXPORT)
    elif path.suffix == ".onnx":
        raise UserError(f"{path} is an ONNX model, not a Paddle one.", "Give it to the simplify stage.")
    elif path.suffix in (".pdiparams", ".yml"):
        graphs = [path.with_suffix(ending) for ending in _GRAPH_ENDINGS]
        missing = UserError(f"{path} has no {graphs[0].name} or {graphs[1].name} beside it.", _WANTED)
    else:
        return path
    for graph in graphs:
        if graph.is_file():
            return graph
    raise missing


def _graph_in_folder(folder: Path) -> Path:
    seen: list[Path] = []
    level = [folder]
    for _ in range(8):  # The shallowest model wins. The bound ends a loop of links.
        # Archives made on macOS hold a hidden `._name` twin of every file.
        entries = sorted(e for d in level for e in d.glob("*") if not e.name.startswith((".", "__MACOSX")))
        graphs: dict[Path, Path] = {}
        for file in filter(_is_graph, entries):
            graphs.setdefault(file.with_suffix(""), file)
        if len(graphs) == 1:
            return next(iter(graphs.values()))
        if graphs:
            names = ", ".join(str(graph.relative_to(folder)) for graph in graphs.values())
            raise UserError(f"{folder} holds several models: {names}.", "Give the file of the one you want.")
        seen += entries
        level = [entry for entry in entries if entry.is_dir()]
    raise _no_model(folder, seen)


def _no_model(folder: Path, entries: list[Path]) -> UserError:
    def first(*endings: str) -> Path | None:
        return next((e.relative_to(folder) for e in entries if e.name.lower().endswith(endings)), None)

    if file := first(".pdiparams"):
        graphs = f"{file.with_suffix('.json')} or {file.with_suffix('.pdmodel')}"
        return UserError(f"{folder} holds the weights {file}, but no graph: {graphs} is missing.", _WANTED)
    if file := first(*_CHECKPOINT_ENDINGS):
        return UserError(f"{folder} holds a training checkpoint ({file}), not an inference model.", _EXPORT)
    message = f"{folder} holds no Paddle inference model."
    if file := first(*_ARCHIVE_ENDINGS):
        return UserError(message, f"To use the archive {file}, give its own path.")
    if file := first(".onnx"):
        return UserError(message, f"Give the ONNX model {file} to the simplify stage.")
    return UserError(message, _WANTED)

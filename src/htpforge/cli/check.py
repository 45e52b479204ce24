"""`htpforge check PATH`: verify a release bundle, or name what HTP cannot run of a model."""

import argparse
from pathlib import Path

from htpforge.errors import UserError
from htpforge.model.placement import where_it_runs
from htpforge.qnn.latency import in_words
from htpforge.release import wording
from htpforge.release.archive import read_seal
from htpforge.release.reading import check_bundle
from htpforge.sources.receipt import sha256_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="a bundle, packed or unpacked; or an ONNX or Paddle model")
    parser.add_argument(
        "--shape", action="append", default=[], metavar="[INPUT=]1x3x48x320", help="as for init"
    )
    parser.add_argument("--sha256", metavar="HEX", help="the archive's hash, from a source that you trust")


def run(args: argparse.Namespace) -> None:
    path: Path = args.bundle
    endings = {file.suffix.lower() for file in (path.iterdir() if path.is_dir() else [path])}
    if endings & {".onnx", ".pdiparams", ".pdmodel"} or (path / "inference.json").exists():
        _check_model(path, args.shape)
        return
    manifest = check_bundle(path)
    digest = None if path.is_dir() else sha256_of(path)
    if args.sha256 and args.sha256.lower() != digest:
        found = f"its sha256 is {digest}" if digest else "a folder has no sha256"
        raise UserError(
            f"{path}: {found}, but --sha256 says {args.sha256}.", "Give the archive that was released."
        )
    for binary in manifest["binaries"]:
        sizes = wording.size(binary["size"]) + (
            f", needs {wording.memory(binary)}" if "memory_mb" in binary else ""
        )
        print(f"{binary['path']}: {binary['soc']}, QNN {binary['qnn_version']}, {sizes}")
        for graph in binary["graphs"]:
            shapes = ", ".join(wording.shape(port["source"]) for port in graph["inputs"])
            print(f"  {graph['name']} ({shapes}): {wording.accuracy(graph)}")
            if "profile" in graph:
                print(f"    {in_words(graph['profile'])}")
        for whole in binary.get("placement", ()):
            print(f"  {whole['wrapper']}: {where_it_runs(whole)}")
    for extra in manifest["files"]:
        print(f"{extra['path']}: {wording.size(extra['size'])}")
    print(f"OK: every file of {wording.title(manifest)} matches its manifest.")
    if digest:
        print(f"sha256 {digest}")
        if read_seal(path) == "absent":
            print("Another tool has packed these files again, so this is not the released archive's hash.")


def _check_model(path: Path, shapes: list[str]) -> None:
    from htpforge.graph.simplify import refusal
    from htpforge.paddle.convert import convert
    from htpforge.starter.blockers import find_blockers
    from htpforge.starter.model import choose_shapes, parse_shapes, read_model

    model = read_model(path)
    chosen = choose_shapes(model, parse_shapes(shapes, list(model.inputs)), {})
    static, blockers = find_blockers(model.onnx or convert(path, shapes=chosen), chosen)
    if blockers:
        error = refusal(static, blockers)
        raise UserError(f"{path}: {error.message}", error.fix)
    print(f"OK: all {len(static.graph.node)} nodes of {path} can be lowered for HTP.")

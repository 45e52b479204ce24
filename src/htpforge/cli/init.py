"""`htpforge init MODEL --soc SOC --samples FOLDER`: write a working model repo."""

import argparse
import contextlib
import os
import re
import shlex
import tempfile
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from htpforge.errors import UserError, some
from htpforge.evaluation.catalog import DEFAULT_MAX_DROP, TASKS, versions
from htpforge.pipeline.planner import make_plan
from htpforge.qnn.socs import FIRST_MODERN_ARCH, find_soc
from htpforge.samples import arrays, images
from htpforge.samples.inference_yml import read_preprocess
from htpforge.samples.reader import Reader
from htpforge.sources.archives import unpacked
from htpforge.sources.remote import fetch, parse_source
from htpforge.starter import files
from htpforge.starter.blockers import find_blockers
from htpforge.starter.language import is_language_model, language_facts
from htpforge.starter.model import Model, Shape, choose_shapes, dig, parse_shapes, read_model
from htpforge.starter.task import Guess, guess_task

_GUESS = {"resize": "stretch", "mean": 0.5, "std": 0.5}
_USUAL = (
    "CHECK `preprocess`: it is the usual one for such a model, and must be what this one was trained with."
)
_GUESSED = "CHECK `preprocess`: it is a guess. It must be what the model was trained with."


class _PrintSchema(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(files.schema_text(), end="")
        parser.exit()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        help=(
            "a Paddle model's folder or archive, an ONNX file, a pinned URL of one, "
            "or a language model's folder"
        ),
    )
    add("--soc", required=True, nargs="+", action="extend", help="the chips, as `htpforge socs` lists them")
    add("--samples", required=True, metavar="FOLDER", help="real inputs: images, .npy or .npz files, or text")
    add("--shape", action="append", default=[], metavar="[INPUT=]1x3x48x320", help="an input's shape")
    add("--preprocess", metavar="YAML", help="the samples stage's option, such as '{resize: pad, mean: 0.5}'")
    add("--task", choices=list(TASKS), help="what verify scores (default: as the model suggests)")
    add("--labels", type=Path, metavar="PATH", help="the samples' labels")
    add(
        "--dictionary",
        type=Path,
        metavar="FILE",
        help="the characters or classes (default: beside the model)",
    )
    add("--parts", type=int, metavar="N", help="a language model's binaries (default: by its size)")
    add("--context-length", type=int, metavar="N", help="a language model's most tokens (default: 1024)")
    add("--name", help="the release's name (default: the model's)")
    add("--into", type=Path, default=Path(), metavar="FOLDER", help="where to write (default: here)")
    add("--schema", action=_PrintSchema, nargs=0, help=f"only print {files.SCHEMA_FILE}, to renew it")


def run(args: argparse.Namespace) -> None:
    root = Path(os.path.realpath(args.into))
    files.refuse_if_taken(args.into)
    socs = list(dict.fromkeys(find_soc(name).name for word in args.soc for name in word.split(",") if name))
    is_language = is_language_model(Path(args.model))
    others = ("shape", "preprocess", "labels", "dictionary") if is_language else ("parts", "context_length")
    for name in (name for name in others if getattr(args, name)):
        raise UserError(f"--{name.replace('_', '-')} is not for such a model.", "Remove it.")
    if is_language and args.task not in (None, "language_model"):
        raise UserError(f"--task {args.task} is not for a language model.", "Remove it.")
    text, lines = (_for_language if is_language else _for_any)(args, root, socs or [find_soc("").name])
    try:
        make_plan(root, text.encode(), {})
    except UserError as error:
        raise UserError(f"Nothing was written, since the pipeline would not work:\n{error}") from None
    print(*files.write_repo(root, text), "", *filter(None, lines), sep="\n")
    change = "" if root == Path.cwd() else f"cd {shlex.quote(str(args.into))} && "
    print(f"Next: {change}doit")


def _for_language(args: argparse.Namespace, root: Path, socs: list[str]) -> tuple[str, list[str]]:
    """The pipeline, and what to say of it."""
    folder, samples = Path(args.model), Path(args.samples)
    for path in (path for path in (folder, samples) if root.is_relative_to(path.resolve())):
        raise UserError(f"{path} would hold the repo itself.", "Choose a folder outside it with --into.")
    facts = language_facts(folder, samples, args.parts, args.context_length)
    facts["can_share"] = all(find_soc(soc).shares_weights for soc in socs)
    name = args.name or _name_of(Model(False, {}), args.model)
    places = {"model": _from_root(folder, root), "samples": _from_root(samples, root)}
    text = files.render_pipeline(kind="language", name=name, socs=socs, **places, **facts)
    return text, [
        f"{name}: {facts['family']}, with a context of {facts['context_length']}, for {', '.join(socs)}."
    ]


def _for_any(args: argparse.Namespace, root: Path, socs: list[str]) -> tuple[str, list[str]]:
    model, location = _open_model(args.model, root)
    has_images, sampled = _look_at_samples(Path(args.samples), root, list(model.inputs))
    shapes = choose_shapes(model, parse_shapes(args.shape, list(model.inputs)), sampled)
    config = _from_root(model.config_file, root) if model.config_file else None
    guess = guess_task(model, shapes)
    if args.task and args.task != guess.task:
        guess = Guess(args.task)
    wants_steps = has_images or args.preprocess
    preprocess, note = _preprocess(args.preprocess, model, config, guess) if wants_steps else (None, "")
    gate, gate_note = _gate(guess, args.dictionary or guess.dictionary, root)
    labels = args.labels or (Path(args.samples) if _has_class_folders(Path(args.samples), guess) else None)
    name = args.name or _name_of(model, args.model)
    are_old = all(find_soc(soc).arch < FIRST_MODERN_ARCH for soc in socs)
    text = files.render_pipeline(
        name=name,
        socs=socs,
        is_paddle=model.is_paddle,
        model=location,
        shapes=shapes,
        fallback_note=(fallback_note := _why_fall_back(model, shapes)),
        samples=_from_root(Path(args.samples), root),
        preprocess=preprocess,
        preprocess_note=note,
        precision="keep" if model.quantized else "w8a16",
        fit_to=socs[0] if socs and are_old and not model.quantized else "",
        config=config,
        labels=_from_root(labels, root) if labels else None,
        gate=gate,
        gate_note=gate_note,
    )
    inputs = ", ".join(f"{input_name} {'x'.join(map(str, shape))}" for input_name, shape in shapes.items())
    notes = [f"Task: {gate['task']}." if "task" in gate else "", note, gate_note, fallback_note]
    return text, [f"{name}: {inputs}, for {', '.join(socs)}.", *notes]


def _why_fall_back(model: Model, shapes: dict[str, Shape]) -> str:
    """Empty if HTP runs all of it, or if the build will have to say what is wrong."""
    with contextlib.suppress(UserError):
        if model.onnx and (blockers := find_blockers(model.onnx, shapes)[1]):
            ops = some(list(dict.fromkeys(re.sub(r"[^\w.]", "?", blocker.op) for blocker in blockers)), 6)
            return f"cpu_fallback is on, as HTP cannot run its {ops}. `htpforge check` on the model says why."
    return ""


def _open_model(given: str, root: Path) -> tuple[Model, str]:
    """The model, and how the pipeline names it."""
    if "://" in given:
        with tempfile.TemporaryDirectory(prefix="htpforge-") as folder:
            model = read_model(fetch(parse_source(given), Path(folder)))
        return replace(model, graph=None, config_file=None), given
    path = Path(given)
    model = read_model(path)
    # A folder that holds the repo would change with every build, so one of its files stands for it.
    by_file = not path.exists() or root.is_relative_to(path.resolve())
    return model, _from_root(model.graph if by_file and model.graph else path, root)


def _from_root(path: Path, root: Path) -> str:
    """Relative to the repo, unless it was given as an absolute path that lies elsewhere."""
    full = Path(os.path.abspath(path))
    if path.is_absolute() and not full.is_relative_to(root):
        return full.as_posix()
    return Path(os.path.relpath(full, root)).as_posix()


def _look_at_samples(path: Path, root: Path, inputs: list[str]) -> tuple[bool, dict[str, Shape]]:
    """Whether there are images, and the shapes of the first arrays."""
    if root.is_relative_to(path.resolve()):
        raise UserError(
            f"--samples {path} holds the repo itself.", "Put the samples in a folder of their own."
        )
    with unpacked(path) as folder:
        names = [Path(sample.name) for sample in Reader([]).find(folder, path)]
        if len(names) < 2:
            raise UserError(f"{path} has one sample, and some must be held out.", "Give a few dozen or more.")
        first = next((name for name in names if name.suffix.lower() in (".npy", ".npz")), None)
        found = arrays.load_numpy(folder / first, str(path / first)) if first else {}
    by_input = {inputs[0]: found} if isinstance(found, np.ndarray) else found
    has_images = any(name.suffix.lower() in images.ENDINGS for name in names)
    return has_images, {name: list(array.shape) for name, array in by_input.items()}


def _gate(guess: Guess, dictionary: Path | None, root: Path) -> tuple[dict[str, Any], str]:
    """verify's options, and a comment on them."""
    by_noise = {"min_sqnr_db": 20}
    try:
        versions({"task": guess.task})
    except UserError as error:
        return by_noise, f"To gate on `task: {guess.task}` instead: {error.fix}"
    if not guess.task:
        return by_noise, "Its task is not known, so `dictionary` is left out. Give --task." * bool(dictionary)
    gate: dict[str, Any] = {"task": guess.task, "max_drop": DEFAULT_MAX_DROP}
    gate |= {"dictionary": _from_root(dictionary, root)} if dictionary else {}
    gate |= {"postprocess": dict(sorted(guess.postprocess.items()))} if guess.postprocess else {}
    return (
        (gate, "") if guess.is_sure else (gate | by_noise, "The task is a guess, so the SQNR is gated too.")
    )


def _has_class_folders(samples: Path, guess: Guess) -> bool:
    return samples.is_dir() and 1 < guess.classes == sum(each.is_dir() for each in samples.glob("[!._]*"))


def _preprocess(given: str | None, model: Model, config: str | None, guess: Guess) -> tuple[Any, str]:
    """The option's value, None if it needs none, and a comment on it."""
    if given:
        try:
            return yaml.safe_load(given), ""
        except yaml.YAMLError:
            fix = "Write it like '{resize: pad, color: BGR, mean: 0.5, std: 0.5}'."
            raise UserError(f"--preprocess {given} is not YAML.", fix) from None
    if model.config_text is None:
        return (guess.preprocess, _USUAL) if guess.preprocess else (_GUESS, _GUESSED)
    try:
        steps = read_preprocess(model.config_text, config or "inference.yml")
    except UserError as error:
        raise UserError(
            error.message, "Give the steps with --preprocess, as a map or as FILE.py:FUNCTION."
        ) from None
    return (
        None if model.is_paddle else config or steps,
        "Images are prepared as the model's inference.yml says.",
    )


def _name_of(model: Model, given: str) -> str:
    path = Path(os.path.abspath(given.partition("#")[0].partition("?")[0]))
    stem = re.sub(r"\.(onnx|json|pd\w+|tar(\.\w+)?|tgz|zip)$", "", path.name)
    fallback = path.parent.name if stem in ("model", "inference") and path.is_file() else stem
    name = unicodedata.normalize("NFC", str(dig(model.config, "Global", "model_name") or fallback))
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "model"

"""`htpforge generate BUNDLE PROMPT`: a language model's answer, from libGenie on the emulator."""

import argparse
import json
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from htpforge.errors import UserError
from htpforge.language.text import LANGUAGE_FILE, TOKENIZER, Text
from htpforge.qnn.compile.context import UNSHARED
from htpforge.release.genie import CONFIG, HTP_CONFIG
from htpforge.release.reading import check_bundle, read_member
from htpforge.runners.genie import generate
from htpforge.sources.receipt import sha256_of


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=Path, help="the .tar.gz, or the folder that it was unpacked into")
    add("prompt")
    add("--max-tokens", type=int, default=64, metavar="N", help="the longest answer (default: 64)")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--variant", metavar="FOLDER", help="which of the bundle's models (default: the first)")
    add(
        "--artifacts",
        type=Path,
        metavar="FOLDER",
        help="the build's, for its unshared twins (default: nearby)",
    )


def run(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise UserError(f"--max-tokens is {args.max_tokens}.", "Give 1 or more.")
    with tempfile.TemporaryDirectory(prefix="htpforge-") as scratch:
        config = lay_out(args.bundle, folder := Path(scratch), args.variant, args.artifacts)
        text, prompt = Text.read(folder), args.prompt.encode(errors="replace").decode()
        if text.template and not args.raw:
            prompt = text.chat([{"role": "user", "content": prompt}], to_answer=True)
        count, most = len(text.start + text.tokens(prompt)), text.settings.context_length
        if not len(text.start) < count < most:
            raise UserError(
                f"The prompt has {count} tokens, and the model takes 1 to {most - 1}.",
                "Give another, or build with a larger `context_length`.",
            )
        for token in text.start:  # Genie adds it.
            prompt = prompt.removeprefix(text.tokenizer.id_to_token(token))
        for piece in generate(folder, config, prompt, args.max_tokens):
            print(piece, end="", flush=True)
    print()


def lay_out(bundle: Path, folder: Path, variant: str | None = None, artifacts: Path | None = None) -> Any:
    """Puts what Genie loads on x86 into the folder, and gives the config for that."""
    models = {
        str(PurePosixPath(each["config"]).parent): each
        for each in check_bundle(bundle).get("language_models", ())
    }
    if not models:
        raise UserError(f"{bundle} holds no language model.", "`htpforge run` tries any other binary.")
    if not (home := next((name for name in models if variant in (None, name, name.partition("/")[2])), None)):
        raise UserError(f"{bundle} has no model {variant}.", f"Give --variant one of {', '.join(models)}.")
    for name in (TOKENIZER, LANGUAGE_FILE, HTP_CONFIG):
        (folder / name).write_bytes(read_member(bundle, f"{home}/{name}"))
    files, has_twins = [], False
    for number, path in enumerate(models[home]["binaries"]):
        info = json.loads(read_member(bundle, str(PurePosixPath(path).with_name("context.json"))))
        files.append(file := folder / f"{number}.bin")
        if info["shared_weights_bytes"]:
            file.symlink_to(_twin(bundle, path, info.get("unshared_sha256"), artifacts).resolve())
            has_twins = True
        else:
            file.write_bytes(read_member(bundle, path))
    if has_twins:
        print(
            "x86 cannot load shared weights, so this runs the build's unshared twins of the binaries.",
            file=sys.stderr,
        )
    config = json.loads(read_member(bundle, f"{home}/{CONFIG}"))
    config["dialog"]["engine"]["model"]["binary"]["ctx-bins"] = [file.name for file in files]
    return config


def _twin(bundle: Path, path: str, sha256: str | None, artifacts: Path | None) -> Path:
    above = [folder for folder in bundle.resolve().parents if folder.name == "artifacts"]
    for folder in [artifacts] if artifacts else [*above[:1], Path("artifacts")]:
        for file in sorted(folder.rglob(UNSHARED)):
            if sha256_of(file) == sha256:
                return file
    raise UserError(
        f"{bundle}: {path} shares weights between its graphs, which only a device can load, "
        f"and its {UNSHARED} was not found.",
        "Give --artifacts the folder of the build that made it, or build without `share_weights`.",
    )

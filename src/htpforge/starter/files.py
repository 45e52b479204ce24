"""The files of a new model repo. What is there already is kept, and at most added to."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from htpforge.errors import UserError
from htpforge.pipeline.model import PIPELINE
from htpforge.starter.editor_schema import editor_schema
from htpforge.starter.model import dig

SCHEMA_FILE = "pipeline.schema.json"
_LOADER = '[tool.doit]\nloader = "htpforge"\n'
_IGNORED = ("/artifacts/", "/.htpforge/")
_ELSEWHERE = "Choose another folder with --into."


def render_pipeline(fit_to: str = "", kind: str = "pipeline", **facts: Any) -> str:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["yaml"] = _flow
    template = Path(__file__).with_name(f"{kind}.yaml.jinja").read_text(encoding="utf-8")
    facts = {"labels": None, "gate": {"min_sqnr_db": 20}, "gate_note": "", "fallback_note": ""} | facts
    return environment.from_string(template).render(schema_file=SCHEMA_FILE, fit_to=fit_to, **facts)


def _flow(value: Any) -> str:
    """YAML on one line, in which text stays text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    plain = re.fullmatch(r"([A-Za-z_/]|\.\./)[\w./-]*", value)
    if plain and value.lower() not in ("y", "n", "yes", "no", "on", "off", "true", "false", "null"):
        return value
    return json.dumps(value.replace("${", "$${"), ensure_ascii=not value.isprintable())


def schema_text() -> str:
    return json.dumps(editor_schema(), indent=1) + "\n"


def refuse_if_taken(root: Path) -> None:
    if os.path.lexists(root / PIPELINE):
        raise UserError(f"{root / PIPELINE} exists, and init overwrites nothing.", _ELSEWHERE)
    if (root / "dodo.py").exists():
        raise UserError(f"{root / 'dodo.py'} exists, and doit would no longer read it.", _ELSEWHERE)
    artifacts = root / "artifacts"
    if artifacts.is_dir() and any(artifacts.iterdir()) and not (artifacts / "last-run.json").exists():
        raise UserError(f"{artifacts} holds files, and builds write their outputs there.", _ELSEWHERE)


def write_repo(root: Path, pipeline: str) -> list[str]:
    """Write or extend the files, and say what was done to each."""
    additions = {
        "pyproject.toml": _pyproject_addition(root / "pyproject.toml"),
        ".gitignore": _gitignore_addition(root / ".gitignore"),
        SCHEMA_FILE: "" if os.path.lexists(root / SCHEMA_FILE) else schema_text(),
        PIPELINE: pipeline,  # Last, so that init can be run again if one of the others fails.
    }
    root.mkdir(parents=True, exist_ok=True)
    done = []
    for name, text in additions.items():
        if not text:
            done.append(f"kept      {name}")
            continue
        before = _read(root / name)
        with (root / name).open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in before else "\n") as file:
            file.write(f"\n{text}" if before else text)
        done.append(f"{'added to' if before else 'wrote':9} {name}")
    return done[::-1]


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _pyproject_addition(path: Path) -> str:
    try:
        text = _read(path).decode("utf-8")
        if dig(tomllib.loads(text), "tool", "doit", "loader") == "htpforge":
            return ""
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.", f"Mend it. Or: {_ELSEWHERE}") from None
    try:
        tomllib.loads(f"{text}\n{_LOADER}")
    except ValueError:
        raise UserError(
            f"{path} has its own settings for doit.",
            'Put `loader = "htpforge"` under [tool.doit] there, or choose another folder with --into.',
        ) from None
    return _LOADER


def _gitignore_addition(path: Path) -> str:
    present = {line.strip().strip("/") for line in _read(path).decode("utf-8", "replace").splitlines()}
    return "".join(f"{pattern}\n" for pattern in _IGNORED if pattern.strip("/") not in present)

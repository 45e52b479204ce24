"""Reads the substitutions of a `run` command."""

from collections.abc import Mapping
from typing import Any

from htpforge.errors import UserError
from htpforge.pipeline.model import Piece
from htpforge.pipeline.problems import Place, Problems
from htpforge.pipeline.template import look_up, size_of, split, word


def parse_command(text: str, scope: Mapping[str, Any], place: Place, problems: Problems) -> list[Piece]:
    """`scope` maps each name under `inputs` and `outputs` to itself."""
    pieces: list[Piece] = []
    try:
        parts = split(text)
    except UserError as error:
        problems.add(place, error.message, error.fix)
        return pieces
    for part in parts:
        try:
            if isinstance(part, str):
                pieces.append(part)
            elif part[0] in ("inputs", "outputs"):
                pieces.append({part[0].removesuffix("s"): look_up(part, scope)})
            else:
                value = look_up(part, scope)
                pieces.append({"words": [word(v) for v in (value if isinstance(value, list) else [value])]})
        except UserError as error:
            problems.add(place, error.message, error.fix)
        else:
            problems.expand(place, size_of(pieces[-1]))
    return pieces

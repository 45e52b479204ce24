"""What a new pipeline must know of a language model's folder."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from htpforge.errors import UserError
from htpforge.language.checkpoint import Checkpoint
from htpforge.language.settings import MOST_PARTS, read_settings
from htpforge.language.text import Text
from htpforge.samples.text import read_windows

WEIGHTS_IN_A_PART = 400e6
USUAL_CONTEXT = 1024


def is_language_model(path: Path) -> bool:
    """Or any other folder of Transformers', which is then refused by its name."""
    return (path / "config.json").is_file() and not any(
        file.suffix.lower() in (".onnx", ".pdiparams") for file in path.iterdir()
    )


def language_facts(
    folder: Path, samples: Path, parts: int | None, context_length: int | None
) -> dict[str, Any]:
    settings = read_settings(folder)
    Checkpoint(folder)
    length, most = (
        context_length or min(USUAL_CONTEXT, settings.most_positions),
        min(MOST_PARTS, settings.layers),
    )
    if not 16 <= length <= settings.most_positions:
        raise UserError(f"--context-length is {length}.", f"Give 16 to {settings.most_positions}.")
    if parts is not None and not 1 <= parts <= most:
        raise UserError(f"--parts is {parts}.", f"Give 1 to {most}.")
    read_windows(Text.of_model(folder, replace(settings, context_length=length)), samples, least=2)
    parts = parts or min(math.ceil(settings.weights / WEIGHTS_IN_A_PART), most)
    return {
        "family": settings.family,
        "context_length": length,
        "prompt_rows": min(32, length // 4),
        "parts": parts,
    }

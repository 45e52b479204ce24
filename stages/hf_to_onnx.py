"""A language model's Hugging Face folder to static ONNX: a prompt graph, a token graph, and the tokenizer."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from htpforge import Context, Input, OptionError, Output, Planned, stage
from htpforge.model.staged import model_outputs
from htpforge.schemas import load


def check(options: dict[str, Any], upstream: Sequence[Planned]) -> None:
    if 2 * options["prompt_rows"] > options["context_length"]:
        raise OptionError(
            "prompt_rows",
            f"prompt_rows is {options['prompt_rows']}, more than half of context_length: "
            f"{options['context_length']}.",
            "Lower it, or raise `context_length`.",
        )


@stage(
    inputs={"model": Input()},
    outputs={
        **model_outputs("model", "model", "static_onnx"),
        "token": Output("token.onnx", refers_to=("model_data",), minor=True),
        "tokenizer": Output("tokenizer", "tokenizer", minor=True),
    },
    options=load("stages/hf_to_onnx"),
    packages=["numpy", "onnx", "safetensors", "tokenizers"],
    check=check,
    predictable=True,
)
def hf_to_onnx(ctx: Context) -> None:
    from htpforge.language.export import export
    from htpforge.language.forms import with_rows
    from htpforge.language.settings import read_settings
    from htpforge.language.text import LANGUAGE_FILE, TOKENIZER, Text
    from htpforge.model.io import save_together

    folder, outputs = ctx.inputs["model"], ctx.outputs
    settings = replace(read_settings(folder), **ctx.options)
    if settings.context_length > settings.most_positions:
        raise OptionError(
            "context_length",
            f"context_length is {settings.context_length}, "
            f"but the model knows {settings.most_positions} positions.",
            "Lower it.",
        )
    record = Text.of_model(folder, settings).record()
    outputs["tokenizer"].mkdir()
    shutil.copyfile(folder / TOKENIZER, outputs["tokenizer"] / TOKENIZER)
    (outputs["tokenizer"] / LANGUAGE_FILE).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    prompt = export(folder, settings, ctx.progress)
    save_together(
        {outputs["model"]: prompt, outputs["token"]: with_rows(prompt, settings, 1)}, outputs["model_data"]
    )
    ctx.note(f"{settings.family}, {settings.layers} layers, {settings.weights / 1e6:.4g} million weights")

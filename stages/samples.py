"""Prepare the user's data for the model, and split it into calibration and held-out samples."""

from htpforge import Context, Input, Output, UserError, stage
from htpforge.model.staged import external_data
from htpforge.samples.input_list import listed_files
from htpforge.schemas import load


def _of_text(ctx: Context) -> None:
    from htpforge.language.text import Text
    from htpforge.samples.text import collect_text

    inputs, options = ctx.inputs, ctx.options
    if "data" not in inputs or {"preprocess", "random", "labels"} & {*options, *inputs}:
        raise UserError(
            "a language model's samples are text, with no `preprocess`, `random` or `labels`.",
            "Give text or chats as `data`.",
        )
    sources = Text.read(inputs["tokenizer"]), inputs["data"], inputs.get("holdout")
    written = collect_text(
        ctx.outputs["samples"], *sources, options.get("limit"), options["holdout_fraction"]
    )
    ctx.outputs["labels"].write_text('{"version": 1}\n', encoding="utf-8")
    ctx.note(f"{len(written.calibration)} windows of text for calibration, {len(written.holdout)} held out")


@stage(
    inputs={
        "model": Input("static_onnx", related=external_data),
        "data": Input(optional=True, related=listed_files),
        "holdout": Input(optional=True, related=listed_files),
        "labels": Input(optional=True, many=True),
        "tokenizer": Input("tokenizer", optional=True),
    },
    outputs={"samples": Output("samples", "samples"), "labels": Output("labels.json", "labels", minor=True)},
    options=load("stages/samples"),
    packages=["numpy", "pillow"],
    predictable=True,
)
def samples(ctx: Context) -> None:
    from htpforge.samples.collect import collect
    from htpforge.samples.reader import Reader

    options = ctx.options
    if "tokenizer" in ctx.inputs:
        _of_text(ctx)
        return
    reader = Reader.for_model(
        ctx.inputs["model"], options.get("preprocess"), options["raw_layout"], options["raw_dtype"]
    )
    written = collect(
        ctx.outputs["samples"],
        reader,
        ctx.inputs.get("data"),
        ctx.inputs.get("holdout"),
        limit=options.get("limit"),
        holdout_fraction=options["holdout_fraction"],
        random=options.get("random"),
        labels=[file for found in ctx.artifacts["labels"] for file in found.files.values()],
        labels_file=ctx.outputs["labels"],
        progress=ctx.progress,
    )
    kind = "RANDOM samples" if written.random else "samples"
    layout = f", raw_layout: {reader.raw_layout}" * reader.has_read_raw
    ctx.note(f"{len(written.calibration)} {kind} for calibration, {len(written.holdout)} held out{layout}")

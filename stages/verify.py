"""Run a context binary on the emulator over the held-out samples, and hold it to the float model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from htpforge import Context, Input, OptionError, Output, Planned, UserError, stage
from htpforge.model.staged import external_data
from htpforge.qnn.sdk.library import library_tools
from htpforge.schemas import load


def check(options: dict[str, Any], upstream: Sequence[Planned]) -> dict[str, Any]:
    if "min_metric" in options and "metric" not in options:
        raise OptionError(
            "min_metric", "min_metric has no metric to apply to.", "Add `metric: file.py:name`."
        )
    compiler = next((task.options for task in upstream if task.uses == "htp_compile"), {})
    return {"sdk": compiler["sdk"]} | options if "sdk" in compiler else options


@stage(
    inputs={
        "context": Input("context"),
        "model": Input("static_onnx", many=True, related=external_data),
        "source": Input("source_onnx", many=True, optional=True, related=external_data),
        "samples": Input("samples", many=True),
        "quantized": Input("qdq_onnx", many=True, optional=True, related=external_data),
    },
    outputs={"accuracy": Output("accuracy.json", "accuracy")},
    options=load("stages/verify"),
    packages=["numpy", "onnx", "onnxruntime", "onnxruntime-qnn", "pillow"],
    tools=lambda options: library_tools(options.get("sdk")),
    check=check,
    gate=True,
    deliverable=True,
    why_varies="The figures' last digits differ between kinds of CPU. Name the compile stage to stop there.",
)
def verify(ctx: Context) -> None:
    from htpforge.runners.emulator import Emulator
    from htpforge.verify import accuracy
    from htpforge.verify.gate import Thresholds

    def find(name: str, axes: Mapping[str, str]) -> list[Path]:
        """The inputs that went into the graph with these gathered values."""
        given = ctx.artifacts.get(name, ())
        return [each.path for each in given if all(axes.get(a, v) == v for a, v in each.axes.items())]

    def reference_for(axes: Mapping[str, str]) -> accuracy.Reference:
        models, samples = find("model", axes), find("samples", axes)
        if not models or not samples:
            raise UserError(f"No float model or samples match the graph for {dict(axes)}.", "Check `needs`.")
        quantized, source = (next(iter(find(name, axes)), None) for name in ("quantized", "source"))
        return accuracy.Reference(models[0], samples[0], quantized, source)

    options, binary = ctx.options, ctx.inputs["context"]
    info = json.loads(binary.with_name("context.json").read_text(encoding="utf-8"))
    of_parts: Any = options.get("min_part_sqnr_db", options["min_sqnr_db"])
    limits = Thresholds(
        options["min_sqnr_db"],
        options.get("min_top1_agreement"),
        options.get("min_metric"),
        of_parts,
    )
    with Emulator(binary, info, sdk=options.get("sdk")) as runner:
        result = accuracy.verify(
            runner,
            info,
            reference_for,
            limits,
            limit=options.get("limit"),
            metric=options.get("metric"),
            progress=ctx.progress,
        )
    ctx.outputs["accuracy"].write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    ctx.note(accuracy.headline(result))

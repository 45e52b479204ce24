"""Run a context binary over the held-out samples, on the emulator or a device, and hold it to the float
model."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from htpforge import Artifact, Context, Input, OptionError, Output, Planned, UserError, stage
from htpforge.evaluation.catalog import check_task, versions
from htpforge.model.staged import external_data
from htpforge.qnn.sdk.library import library_tools
from htpforge.runners.device.identity import check_device, device_tools
from htpforge.schemas import load

if TYPE_CHECKING:
    from htpforge.runners.base import Runner
    from htpforge.verify.accuracy import Reference

DEFAULT_SQNR_DB = 20
DEFAULT_RISE = 0.05
LANGUAGE_MODEL = "language_model"
FAILED_REPORT = "failed-report.html"


def check(options: dict[str, Any], upstream: Sequence[Planned]) -> dict[str, Any]:
    if "min_metric" in options and "metric" not in options:
        raise OptionError(
            "min_metric", "min_metric has no metric to apply to.", "Add `metric: file.py:name`."
        )
    check_device(options)
    if any(task.uses == "hf_to_onnx" for task in upstream):
        options = check_task({"task": LANGUAGE_MODEL, "max_drop": DEFAULT_RISE} | options)
        if options["task"] != LANGUAGE_MODEL or "metric" in options or options.get("golden") == "sample":
            raise OptionError(
                "task",
                f"a language model takes task: {LANGUAGE_MODEL}, with no `metric` and no `golden: sample`.",
                "Remove those.",
            )
    elif "steps" in options or check_task(options).get("task") == LANGUAGE_MODEL:
        option = "steps" if "steps" in options else "task"
        raise OptionError(option, f"that `{option}` is for a model from hf_to_onnx.", "Remove it.")
    options = check_task(options if "task" in options else {"min_sqnr_db": DEFAULT_SQNR_DB} | options)
    compiler = next((task.options for task in upstream if task.uses == "htp_compile"), {})
    return {"sdk": compiler["sdk"]} | options if "sdk" in compiler else options


def _reference(ctx: Context, axes: Mapping[str, str]) -> "Reference":
    """The inputs that went into the graph with these gathered values."""
    from htpforge.verify.accuracy import Reference

    def find(name: str) -> Artifact | None:
        given = ctx.artifacts.get(name, ())
        return next((each for each in given if all(axes.get(a, v) == v for a, v in each.axes.items())), None)

    model, samples = find("model"), find("samples")
    if not model or not samples:
        raise UserError(f"No float model or samples match the graph for {dict(axes)}.", "Check `needs`.")
    others = find("quantized"), find("source"), samples.companions.get("labels")
    return Reference(model.path, samples.path, *(each.path if each else None for each in others))


def _opener(ctx: Context) -> "Callable[..., Runner]":
    from htpforge.runners.choice import open_runner

    get = ctx.options.get
    return partial(open_runner, sdk=get("sdk"), device=get("device"), runtime=get("runtime"))


def _parts(ctx: Context) -> list[tuple[Path, dict[str, Any]]]:
    """Each binary, with its context.json."""
    binaries = [found.path for found in ctx.artifacts["context"]]
    return [(binary, json.loads(binary.with_name("context.json").read_bytes())) for binary in binaries]


def measure(ctx: Context) -> None:
    from htpforge.verify import accuracy
    from htpforge.verify.for_app import write_for_app, write_for_genie

    parts, opened = _parts(ctx), _opener(ctx)
    (folder := ctx.outputs["measurement"]).mkdir()
    if ctx.options.get("task") == LANGUAGE_MODEL:
        from htpforge.language.text import Text
        from htpforge.verify.language import in_order, measure_language

        settings = Text.read(ctx.inputs["tokenizer"]).settings
        parts = in_order(parts, settings)
        result = measure_language(parts, opened, _reference(ctx, {}), settings, ctx.options, ctx.progress)
        write_for_genie(folder / "app", parts, ctx.options.get("sdk"), ctx.progress)
    elif len(parts) > 1:
        raise UserError("only the parts of a language model are verified together.", "Remove `gather` here.")
    else:
        with opened(*parts[0]) as runner:
            result = accuracy.measure(
                runner, parts[0][1], partial(_reference, ctx), ctx.options, ctx.progress
            )
        write_for_app(folder / "app", *parts[0], partial(_reference, ctx), ctx.options, result)
    (folder / "accuracy.json").write_text(json.dumps(result), encoding="utf-8")


@stage(
    inputs={
        "context": Input("context", many=True),
        "tokenizer": Input("tokenizer", optional=True),
        "model": Input("static_onnx", many=True, related=external_data),
        "source": Input("source_onnx", many=True, optional=True, related=external_data),
        "samples": Input("samples", many=True, companions=("labels",)),
        "quantized": Input("qdq_onnx", many=True, optional=True, related=external_data),
    },
    outputs={"accuracy": Output("accuracy.json", "accuracy"), "app": Output("app", "app", minor=True)},
    options=load("stages/verify"),
    packages=["numpy", "onnx", "onnxruntime", "onnxruntime-qnn", "pillow"],
    tools=lambda options: {**library_tools(options.get("sdk")), **versions(options), **device_tools(options)},
    check=check,
    measure=measure,
    unmeasured=[
        "min_sqnr_db",
        "min_part_sqnr_db",
        "min_top1_agreement",
        "min_metric",
        "max_drop",
        "min_htp_share",
    ],
    deliverable=True,
    why_varies="The figures' last digits differ between kinds of CPU. Name the compile stage to stop there.",
)
def verify(ctx: Context) -> None:
    from htpforge.model.placement import shortfall
    from htpforge.verify import gate, summary

    result, limits = (
        json.loads((ctx.inputs["measurement"] / "accuracy.json").read_bytes()),
        gate.Thresholds.of(ctx.options),
    )
    failures, doubts = [], []
    for graph in result["graphs"]:
        print(*summary.lines(graph, result["ran_on"]), sep="\n")
        if "placement" in graph and (
            text := shortfall(graph["placement"], ctx.options.get("min_htp_share", 0))
        ):
            raise OptionError(
                "min_htp_share", text, "Export the model without those ops, or lower the limit."
            )
        doubt = gate.doubt(graph["task"], limits.max_drop or 0) if graph["task"] else ""
        doubts += [doubt] * bool(doubt)
        if graph["task"]:
            graph["task"]["too_few_samples"] = bool(doubt)
        if missed := list(gate.shortfalls(graph, limits)):
            failures.append((graph, missed + [doubt] * bool(doubt)))
    result |= {"passed": not failures, "thresholds": limits.record()}
    if failures:
        raise _failure(ctx, result, failures)
    for doubt in doubts:
        ctx.warn(doubt)
    ctx.outputs["accuracy"].write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    shutil.copytree(ctx.inputs["measurement"] / "app", ctx.outputs["app"], copy_function=shutil.copyfile)
    ctx.note(summary.headline(result))


def _failure(ctx: Context, result: Mapping[str, Any], failures: Sequence[tuple[Any, list[str]]]) -> UserError:
    """Leaves a report. The advice is for the first graph that failed."""
    from htpforge.qnn.socs import find_soc
    from htpforge.release.report import render_failure
    from htpforge.verify.advice import advise
    from htpforge.verify.crossings import explain

    lines = []
    for graph, missed in failures:
        samples = (
            f"{graph['samples']['used']} {'random' if graph['samples']['random'] else 'held-out'} samples"
        )
        basis = f", over {samples} on the {result['ran_on']}" * ("language" not in graph)
        lines.append(f"graph {graph['name']} is not accurate enough{basis}.")
        lines += [f"  {line}" for line in missed]
    first = failures[0][0]
    if "language" in first:
        advice = [
            "Give calibrate more bits (`block_size: 32`, or w8a16), `recipe: accurate`, or text like this."
        ]
    else:
        advice, reference = [], _reference(ctx, first["axes"])
        if "placement" in first:
            [(binary, info)] = _parts(ctx)
            with _opener(ctx)(binary, info | {"placement": []}) as regions:
                advice += explain(first, reference, regions)
        advice += advise(first, reference, ctx.options, find_soc(result["soc"]), ctx.progress)
    assert ctx.evidence
    (ctx.evidence / FAILED_REPORT).write_bytes(render_failure(result, lines, advice).encode())
    (ctx.evidence / "failed-accuracy.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    return UserError("\n".join(lines), "\n".join([*advice, f"See {ctx.evidence / FAILED_REPORT}."]))

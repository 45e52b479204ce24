"""Estimate how fast a context binary is, read how much memory it needs, and hold both to their limits."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from htpforge import Context, Input, Output, Planned, UserError, stage
from htpforge.model.staged import external_data
from htpforge.qnn.compile.target import targets_of, weights_beside
from htpforge.qnn.sdk.library import WHEEL, library_tools
from htpforge.qnn.socs import Target
from htpforge.runners.device.identity import check_device, device_tools
from htpforge.schemas import load


def _setting(target: Target) -> list[Any]:
    target = target.estimated_as
    return [target.soc.name, target.vtcm_mb, target.optimization]


def check(options: dict[str, Any], upstream: Sequence[Planned]) -> dict[str, Any]:
    """Adds how the binary was compiled, but not for which chip. So chips with a stand-in share its work."""
    check_device(options)
    if not (compiler := next((task.options for task in upstream if task.uses == "htp_compile"), None)):
        return options
    passed_on = {name: compiler[name] for name in ("backend", "sdk", "time_limit") if name in compiler}
    return options | passed_on | {"settings": [_setting(target) for target in targets_of({**compiler})]}


def measure(ctx: Context) -> None:
    from htpforge.qnn.compile.binary import read_graphs
    from htpforge.qnn.compile.search import estimates_for

    backend = ctx.options.get("backend")
    if not backend or not (artifacts := ctx.artifacts["model" if backend == "ort" else "graph"]):
        raise UserError(
            "an estimate is made from the graph that htp_compile was given, and none is upstream.",
            "List the htp_compile stage in `needs`. If that has a `graph` or `model` input, repeat it here.",
        )
    targets = [Target.of(*setting) for setting in ctx.options["settings"]]
    found = estimates_for(read_graphs(artifacts, backend), targets, ctx.options, ctx.progress)
    rows = [[_setting(target), estimates] for target, estimates in found.items()]
    ctx.outputs["measurement"].write_text(json.dumps(rows), encoding="utf-8")


def _time_on_device(ctx: Context, binary: Path, info: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Writes timing.json.

    Gives what takes the place of each graph's estimate, which is nothing on an emulator.
    """
    from htpforge.runners.device.runner import Device
    from htpforge.runners.golden import made_up
    from htpforge.runners.whole import as_stored

    graphs = info["graphs"]
    stored = info | {"graphs": list(map(as_stored, graphs))}
    with Device(binary, stored, ctx.options["device"], ctx.options.get("runtime")) as device:
        times = {graph["name"]: device.milliseconds(graph["name"], made_up(graph)) for graph in graphs}
    where = {"ran_on": device.name, "device": str(device.identity), "qnn_version": device.qnn_version}
    timing = {"version": 1, "context_sha256": info["sha256"], **where, "graphs": times}
    ctx.outputs["timing"].write_text(json.dumps(timing, indent=1) + "\n", encoding="utf-8")
    if device.identity.is_emulator:
        ctx.warn("The device is an emulator, so no latency was measured.")
    return {
        name: {"latency_ms": found["median_ms"], "latency_kind": "measured"}
        for name, found in times.items()
        if found
    }


@stage(
    inputs={
        "context": Input("context"),
        "graph": Input("qnn_graph", many=True, optional=True, related=lambda net: [weights_beside(net)]),
        "model": Input(
            "qdq_onnx",
            many=True,
            optional=True,
            related=external_data,
            when=lambda options: options.get("backend") == "ort",
        ),
    },
    outputs={
        "profile": Output("profile.json", "profile"),
        "timing": Output("timing.json", when=lambda options: "device" in options, minor=True, varies=True),
    },
    options=load("stages/profile"),
    packages=["onnx", "onnxruntime", WHEEL],
    tools=lambda options: library_tools(options.get("sdk")) | device_tools(options),
    check=check,
    measure=measure,
    unmeasured=["context", "max_latency_ms", "max_memory_mb", "device", "runtime"],
    deliverable=True,
)
def profile(ctx: Context) -> None:
    from htpforge.qnn.compile.context import read_info
    from htpforge.qnn.compile.estimate import Estimate
    from htpforge.qnn.latency import in_words
    from htpforge.qnn.profile import LIMITS, describe, excesses

    binary = ctx.inputs["context"]
    info = read_info(binary.with_name("context.json"))
    own = _setting(Target.of(info["soc"], info["vtcm_mb"], info["optimization"]))
    measured = json.loads(ctx.inputs["measurement"].read_bytes())
    rows = [row for setting, found in measured if setting == own for row in found]
    if len(rows) != len(info["graphs"]):
        raise UserError(
            "there is no estimate for this binary's graphs and settings.",
            "List only the htp_compile stage that made it in `needs`.",
        )
    result = describe(binary, info, [Estimate(*row) for row in rows], ctx.options.get("sdk"))
    timed = _time_on_device(ctx, binary, info) if "device" in ctx.options else {}
    judged = result | {"graphs": [graph | timed.get(graph["name"], {}) for graph in result["graphs"]]}
    passed = list(excesses(judged, ctx.options, is_tuned=len(ctx.options["settings"]) > 1))
    result |= {"passed": not passed, "thresholds": {name: ctx.options.get(name) for name in LIMITS}}
    text = json.dumps(result, indent=1) + "\n"
    if passed:
        assert ctx.evidence
        (ctx.evidence / "failed-profile.json").write_text(text, encoding="utf-8")
        raise UserError(*("\n".join(dict.fromkeys(lines)) for lines in zip(*passed, strict=True)))
    slowest = max(judged["graphs"], key=lambda graph: graph["latency_ms"])
    if "max_latency_ms" in ctx.options and slowest["latency_kind"] == "stand_in":
        ctx.warn(
            f"{info['soc']} has no estimate and no published ratio, so max_latency_ms holds only "
            f"{slowest['estimated_on']}'s figure."
        )
    ctx.outputs["profile"].write_text(text, encoding="utf-8")
    ctx.note(f"{'up to ' * (len(rows) > 1)}{in_words(slowest)}, {result['memory_mb']:.3g} MB of memory")

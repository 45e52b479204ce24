"""Quantize a static model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from htpforge import Context, Input, OptionError, Output, UserError, stage
from htpforge.evaluation.catalog import TASK_OPTIONS, check_task, versions
from htpforge.model.staged import external_data, model_outputs, save_model
from htpforge.qnn.socs import find_soc
from htpforge.schemas import load

DEFAULT_TARGET_DB = 30


def _measures(options: Mapping[str, Any]) -> bool:
    """Whether any layer may need a measured range."""
    precisions = [options["precision"], *(entry.get("precision") for entry in options["overrides"].values())]
    return "encodings" in options or any(name not in ("fp16", None) for name in precisions)


def _tools(options: Mapping[str, Any]) -> Mapping[str, str | Path]:
    """The emulator has a say in what `auto` picks."""
    if options["precision"] != "auto":
        return {}
    from importlib.metadata import version

    from htpforge.qnn.sdk.library import WHEEL, is_installed

    return {WHEEL: version(WHEEL) if is_installed() else "missing", **versions(options)}


def _check(options: dict[str, Any], upstream: Sequence[Any]) -> dict[str, Any]:
    if "task" in options and options["precision"] != "auto":
        raise OptionError(
            "task",
            f"only precision: auto aims at a task, and precision is {options['precision']}.",
            "Use precision: auto, or move `task` to the verify stage.",
        )
    for name in ("overrides", "encodings"):
        if options["precision"] == "keep" and options.get(name):
            raise OptionError(
                name,
                f"`{name}` has no effect with precision: keep, which keeps the model's own encodings.",
                f"Remove `{name}`, or start from the float model with another precision.",
            )
    if "max_size_mb" in options and options["precision"] != "auto":
        raise OptionError("max_size_mb", "only precision: auto aims at a size.", "Use that, or remove it.")
    asked = [options["precision"], *(each.get("precision", "") for each in options["overrides"].values())]
    is_narrow = "max_size_mb" in options or any(name.startswith("w4") for name in asked)
    if "block_size" in options and not is_narrow:
        raise OptionError(
            "block_size", "block_size is for 4-bit weights, and there are none.", "Use precision: w4a16."
        )
    if is_narrow and options["weight_scheme"] == "per_tensor":
        raise OptionError("weight_scheme", "4-bit weights cannot be per_tensor.", "Remove `weight_scheme`.")
    if any(task.uses == "hf_to_onnx" for task in upstream) and not {*asked} <= {"w8a16", "w4a16", ""}:
        raise OptionError(
            "precision", "a language model takes w8a16 or w4a16.", "Use those, in `overrides` too."
        )
    if options.get("task") == "language_model":
        raise OptionError(
            "task", "precision: auto cannot aim at language_model.", "Keep that task on verify."
        )
    if "soc" in options:
        try:
            soc = find_soc(options["soc"])
        except UserError as error:
            raise OptionError("soc", error.message, error.fix) from None
        if options["precision"] == "auto" and options["max_weight_bits"] == 16 and not soc.wide_weights:
            raise OptionError(
                "max_weight_bits",
                f"{soc.name} is HTP v{soc.arch}, which takes no 16-bit weights.",
                "Remove `max_weight_bits`, or name a newer chip in `soc`.",
            )
    return check_task(options if "task" in options else {"target_sqnr_db": DEFAULT_TARGET_DB} | options)


@stage(
    inputs={
        "model": Input("static_onnx", related=external_data),
        "samples": Input("samples", optional=True, when=_measures),
        "labels": Input("labels", optional=True, when=lambda options: "task" in options),
    },
    outputs={
        **model_outputs("model", "model", "qdq_onnx"),
        "encodings": Output("encodings.json", "encodings"),
    },
    options=load("stages/calibrate"),
    packages=["numpy", "onnx", "onnxruntime"],
    tools=_tools,
    check=_check,
    freezable=True,
    predictable=True,
    why_varies="Calibration differs between kinds of CPU. `htpforge freeze` keeps one in the repo.",
)
def calibrate(context: Context) -> None:
    from htpforge.model.io import load as load_model
    from htpforge.model.static import StaticModel
    from htpforge.quant.calibrate import calibrate
    from htpforge.quant.formats.aimet import encodings_json
    from htpforge.quant.formats.weight_only import has_narrow_weights_only
    from htpforge.samples.store import read_samples

    inputs = context.inputs
    samples = read_samples(inputs["samples"]) if "samples" in inputs else None
    calibration = samples.calibration if samples else None
    model = load_model(inputs["model"])
    options = {name: value for name, value in context.options.items() if name not in TASK_OPTIONS}
    options.setdefault("target_sqnr_db", None)
    if samples and "task" in context.options:
        from htpforge.evaluation.evaluate import Evaluation

        evaluation = Evaluation.of(context.options, model, inputs.get("labels"), samples, "calibration")
        options |= {"evaluation": evaluation, "max_drop": context.options["max_drop"]}
    if options["precision"] == "keep" and not has_narrow_weights_only(StaticModel.of(model, infer=False)):
        samples = calibration = None
    model = calibrate(model, calibration, **options, progress=context.progress)
    save_model(context, "model", model)
    encodings = encodings_json(model, random_samples=bool(samples and samples.random))
    context.outputs["encodings"].write_text(encodings, encoding="utf-8")

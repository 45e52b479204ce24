"""Quantize a static model."""

from collections.abc import Mapping, Sequence
from typing import Any

from htpforge.schemas import load

from htpforge import Context, Input, OptionError, Output, stage


def _measures(options: Mapping[str, Any]) -> bool:
    """Whether any layer may need a measured range."""
    precisions = [options["precision"], *(entry.get("precision") for entry in options["overrides"].values())]
    return any(precision not in ("fp16", "keep", None) for precision in precisions)


def _check(options: dict[str, Any], upstream: Sequence[Any]) -> None:
    for name in ("overrides", "encodings"):
        if options["precision"] == "keep" and options.get(name):
            raise OptionError(
                name,
                f"`{name}` has no effect with precision: keep, which takes the model's encodings as they are.",
                f"Remove `{name}`, or start from the float model with another precision.",
            )


@stage(
    inputs={"model": Input("static_onnx"), "samples": Input("samples", optional=True, when=_measures)},
    outputs={"model": Output("model.onnx", "qdq_onnx"), "encodings": Output("encodings.json", "encodings")},
    options=load("stages/calibrate"),
    packages=["numpy", "onnx", "onnxruntime"],
    check=_check,
)
def calibrate(context: Context) -> None:
    import onnx

    from htpforge.quant.aimet import encodings_json
    from htpforge.quant.calibrate import calibrate
    from htpforge.samples.store import read_samples

    inputs = context.inputs
    samples = read_samples(inputs["samples"]).calibration if "samples" in inputs else None
    model = calibrate(onnx.load(inputs["model"]), samples, **context.options, progress=context.progress)
    onnx.save(model, context.outputs["model"])
    context.outputs["encodings"].write_text(encodings_json(model), encoding="utf-8")

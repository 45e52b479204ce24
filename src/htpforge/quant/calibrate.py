"""From a static model to a QDQ model."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from htpforge.api import OptionError, Progress, no_progress
from htpforge.errors import BuildWarning, UserError
from htpforge.language.settings import Settings
from htpforge.model.metadata import RECIPE
from htpforge.model.regions import Placement
from htpforge.model.static import StaticModel
from htpforge.qnn.socs import find_soc
from htpforge.quant.core.four_bits import with_four_bits
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.read import read_model
from htpforge.quant.core.scheme import DEFAULT_SOC, FP16, PRECISIONS, Scheme, with_overrides
from htpforge.quant.decoder import calibrate_decoder
from htpforge.quant.formats.equalized import write_factors
from htpforge.quant.formats.export import to_qdq
from htpforge.quant.formats.given import with_encodings
from htpforge.quant.formats.qdq import is_quantized, read_grids
from htpforge.quant.formats.weight_only import has_narrow_weights_only, restored, with_own_grids
from htpforge.quant.improve.equalize import Prepared
from htpforge.quant.regions import by_region
from htpforge.quant.search.recipes import Calibrator, Quantized
from htpforge.samples.store import Split

if TYPE_CHECKING:
    from htpforge.evaluation.evaluate import Evaluation


def calibrate(model: onnx.ModelProto, calibration: Split | None, **options: Any) -> onnx.ModelProto:
    """The options are those of the `calibrate` stage. A float tensor with no Q and DQ is fp16 on HTP."""
    if settings := Settings.of(model.metadata_props):
        return _calibrate_language(model, settings, calibration, options)
    if not Placement.of(model):
        return _calibrate(model, calibration, **options)
    if options.get("evaluation"):
        raise OptionError(
            "task",
            "precision: auto cannot aim at a task for a model with nodes on the CPU.",
            "Give `target_sqnr_db`, which each graph's outputs then reach, and keep `task` on verify.",
        )
    whole = StaticModel.of(model, infer=False)
    if "max_size_mb" in options:
        raise OptionError(
            "max_size_mb",
            "max_size_mb is for a model that is one graph, and this one has nodes on the CPU.",
            "Use precision: w4a16, with `overrides` for the layers that need 8 bits.",
        )
    if not has_narrow_weights_only(whole):
        _check_source(whole, options.get("precision", "w8a16"))
    with_overrides(whole, Scheme(FP16), options.get("overrides") or {})  # Each name must match somewhere.

    def one(piece: onnx.ModelProto, samples: Split | None) -> onnx.ModelProto:
        is_left = options.get("precision") == "keep" and not is_quantized(StaticModel.of(piece))
        return piece if is_left else _calibrate(piece, samples, whole, **options)

    return by_region(model, calibration, one)


def _calibrate_language(
    model: onnx.ModelProto, settings: Settings, calibration: Split | None, options: Mapping[str, Any]
) -> onnx.ModelProto:
    precision = options.get("precision", "w8a16")
    if precision not in PRECISIONS or "encodings" in options or options.get("weight_scheme") == "per_tensor":
        raise OptionError(
            "precision",
            "a language model takes no auto, keep, `encodings` or per_tensor weights.",
            "Use precision: w8a16 or w4a16.",
        )
    if not calibration:
        raise UserError(
            "a language model needs w8a16 or w4a16, and text to calibrate on.",
            "List a samples stage in `needs`.",
        )
    soc, size = find_soc(options.get("soc", DEFAULT_SOC.name)), options.get("block_size", 0)
    scheme, overrides = (
        Scheme(PRECISIONS[precision], soc=soc, block_size=size),
        options.get("overrides") or {},
    )
    recipe, progress = options.get("recipe", "accurate"), options.get("progress", no_progress)
    return calibrate_decoder(model, settings, calibration, scheme, overrides, recipe, progress)


def _calibrate(
    model: onnx.ModelProto,
    calibration: Split | None,
    whole: StaticModel | None = None,
    *,
    precision: str = "w8a16",
    recipe: str = "accurate",
    target_sqnr_db: float | None = 30,
    evaluation: "Evaluation | None" = None,
    max_drop: float = 0,
    max_weight_bits: int = 8,
    weight_scheme: str = "per_channel",
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    encodings: Path | None = None,
    soc: str = DEFAULT_SOC.name,
    block_size: int = 0,
    max_size_mb: float | None = None,
    progress: Progress = no_progress,
) -> onnx.ModelProto:
    """`whole` is the model that this one is a part of. Overrides and encodings may name its other tensors."""
    net, own = read_model(model), None
    if (calibration or precision != "keep") and has_narrow_weights_only(net):
        plain, grids = restored(net)
        net = read_model(plain.to_onnx())
        own, precision = (grids, "w8a16") if precision == "keep" else (None, precision)
        if not own:
            text = "The model's weights are restored to float. `precision: keep` would keep their 4 bits."
            warnings.warn(text, BuildWarning, stacklevel=2)
    _check_source(net, precision)
    if precision == "keep":
        from htpforge.quant.formats.completion import completed

        if (complete := completed(net)) is None:
            return model
        (kept := complete.to_onnx()).metadata_props.extend(model.metadata_props)
        return kept
    default = PRECISIONS["w8a8" if precision == "auto" else precision]
    scheme = Scheme(default, weight_scheme == "per_channel", soc=find_soc(soc), block_size=block_size)
    if own:
        scheme = with_own_grids(net, scheme, own)
    if encodings:
        scheme = with_encodings(net, scheme, encodings, whole)
    scheme = with_overrides(net, scheme, overrides or {}, must_match=whole is None)
    scheme = with_four_bits(net, scheme)
    if all(scheme.of(node) == FP16 for node in net.nodes):
        return model
    _check_float32(net)

    if calibration:
        _check_samples(net, calibration)
        calibrator = Calibrator(net, scheme, calibration, recipe, progress)
        if precision == "auto":
            from htpforge.quant.search import auto, size  # only these need the QNN libraries

            def widen(start: Scheme) -> Quantized:
                if evaluation:
                    aims = evaluation, max_drop, target_sqnr_db
                    return auto.widen_for_task(calibrator, start, *aims, max_weight_bits)
                return auto.widen_to_target(calibrator, start, target_sqnr_db or 0, max_weight_bits)

            result = size.within(max_size_mb, calibrator, scheme, widen) if max_size_mb else widen(scheme)
        else:
            result = calibrator.quantize(calibrator.with_wide_joins(scheme))
    elif precision != "auto" and (scheme.grids or scheme.ranges):
        result = Quantized.plain(Prepared(net, scheme, Measured()))
    else:
        raise UserError(
            f"precision: {precision} needs calibration samples here, and there are none.",
            "List a stage with `uses: samples` in `needs`, or use precision: fp16, which needs none.",
        )
    quantized = to_qdq(result.net, result.grids).to_onnx()
    quantized.metadata_props.extend(model.metadata_props)
    quantized.metadata_props.add(key=RECIPE, value=recipe)
    write_factors(quantized, result.prepared.factors)
    return quantized


def _check_source(net: StaticModel, precision: str) -> None:
    if is_quantized(net) and precision != "keep":
        raise OptionError(
            "precision",
            f"the model is already quantized, but precision is {precision}.",
            "Use precision: keep to take its encodings, or start from the float model.",
        )
    if not is_quantized(net) and precision == "keep":
        raise OptionError(
            "precision",
            "precision: keep takes a quantized model, but this one has no quantized tensors.",
            "Use w8a16 or w8a8 with samples, or fp16 without.",
        )
    read_grids(net)  # refuses the encodings that HTP cannot take


def _check_float32(net: StaticModel) -> None:
    for node in net.nodes:
        for name in node.inputs:
            found = net.types[name].dtype.name if name in net.types else ""
            if node.op != "Cast" and found in ("float16", "bfloat16", "float64"):
                raise UserError(
                    f"{node} works on {found}, and only float32 can be quantized.",
                    "Export the model in float32, or use precision: fp16.",
                )


def _check_samples(net: StaticModel, samples: Split) -> None:
    feed = samples[0]
    for name in net.inputs:
        if name not in feed or feed[name].shape != net.shape(name):
            found = f"shape {list(feed[name].shape)}" if name in feed else "nothing"
            raise UserError(
                f"{samples.sources[0]}: input '{name}' has shape {list(net.shape(name))}, "
                f"but the sample has {found} for it.",
                "Give the samples stage the same model as this one, through `needs`.",
            )

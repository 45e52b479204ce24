"""From a static float model to a QDQ model and its encodings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from htpforge.quant.assign import assign
from htpforge.quant.export import to_qdq
from htpforge.quant.net import Net
from htpforge.quant.ranges import Measured, measure
from htpforge.quant.run import Progress, no_progress
from htpforge.quant.scheme import PRECISIONS, Scheme, with_overrides
from htpforge.samples.store import Split


def calibrate(
    model: onnx.ModelProto,
    calibration: Split | None,
    *,
    precision: str = "w8a16",
    recipe: str = "accurate",
    target_sqnr_db: float = 30,
    max_weight_bits: int = 8,
    weight_scheme: str = "per_channel",
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    encodings: Path | None = None,
    progress: Progress = no_progress,
) -> onnx.ModelProto:
    net = Net.of(model)
    if precision == "keep":
        return model
    scheme = with_overrides(
        net, Scheme(PRECISIONS[precision], weight_scheme == "per_channel"), overrides or {}
    )
    measured = measure(net, calibration, progress=progress) if calibration else Measured()
    return to_qdq(net, assign(net, scheme, measured)).to_onnx()

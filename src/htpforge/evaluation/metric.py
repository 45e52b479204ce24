"""Reading a metric's entry in accuracy.json."""

from collections.abc import Mapping
from typing import Any


def drops(metric: Mapping[str, Any]) -> tuple[float, float, float]:
    """How much worse than the float model a metric is, and the least and the most that this may be."""
    sign = 1 if metric["lower_is_better"] else -1
    least, most = sorted(sign * end + 0.0 for end in metric["interval"])
    return sign * metric["difference"] + 0.0, least, most

"""A latency of profile.json in words, which always say what kind of figure it is."""

from collections.abc import Mapping
from typing import Any


def basis(latency: Mapping[str, Any]) -> str:
    chip, ratio = latency["estimated_on"], latency["ratio"]
    if latency["latency_kind"] == "measured":
        return "the median on the device"
    if latency["latency_kind"] == "estimate":
        return f"estimate for {chip}"
    return f"stand-in {chip}'s estimate, " + (f"times {ratio:g}" if ratio else "not scaled")


def in_words(latency: Mapping[str, Any]) -> str:
    return f"{latency['latency_ms']:.3g} ms ({basis(latency)})"

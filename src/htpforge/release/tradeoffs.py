"""Accuracy against latency and size, for choosing between variants. The template turns it into SVG."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from htpforge.release import wording

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 300, 64, 20, 16, 44
_TICKS = 5
Row = Mapping[str, Any]


def plot_tradeoffs(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Plots for each verify stage with several graphs. Other stages are other models."""
    rows = [{**row, "number": number} for number, row in enumerate(rows, 1)]
    for stage in dict.fromkeys(row["binary"]["stage"] for row in rows):
        own = [row for row in rows if row["binary"]["stage"] == stage]
        for metric, lower_is_better, value in _accuracies(own):
            costs = {
                "estimated latency, ms": [
                    (r, r["graph"]["profile"]["latency_ms"]) for r in own if "profile" in r["graph"]
                ],
                "size, MB": [(row, row["binary"]["size"] / 1e6) for row in own],
            }
            for cost, pairs in costs.items():
                points = [(row, x, y) for row, x in pairs if (y := value(row["graph"])) is not None]
                if len(points) > 1:
                    yield {
                        "stage": stage,
                        "x_title": cost,
                        "y_title": metric,
                        **_plot(points, lower_is_better),
                    }


def _accuracies(rows: Sequence[Row]) -> Iterator[tuple[str, bool, Callable[[Row], float | None]]]:
    """The task's metric, where all have the same one and it is no tie. Then SQNR."""
    tasks = [row["graph"]["accuracy"].get("task", {}) for row in rows]
    if len(names := {task.get("gated") for task in tasks}) == 1 and (name := names.pop()):
        metrics = [task["metrics"][name] for task in tasks]
        if len({metric["binary"] for metric in metrics}) > 1:
            lower_is_better = metrics[0]["lower_is_better"]
            yield name, lower_is_better, lambda graph: graph["accuracy"]["task"]["metrics"][name]["binary"]
    yield "SQNR, dB", False, wording.lowest_sqnr


def _purpose(row: Row) -> tuple[Any, ...]:
    return row["binary"]["soc"], [port["source"]["shape"] for port in row["graph"]["inputs"]]


def _plot(points: Sequence[tuple[Row, float, float]], lower_is_better: bool) -> dict[str, Any]:
    """A point is beaten if another for the same chip and input is as good on both axes, and better on one."""
    _, xs, ys = zip(*points, strict=True)
    room = (max(ys) - min(ys)) / 8 or abs(ys[0]) / 100 or 0.01
    low, high, longest = min(ys) - room, max(ys) + room, 1.1 * max(xs) or 1

    def left(x: float) -> float:
        return round(_LEFT + x / longest * (_WIDTH - _LEFT - _RIGHT), 1)

    def top(y: float) -> float:
        return round(_TOP + (high - y) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    sign, marks = 1 if lower_is_better else -1, list[dict[str, Any]]()
    for row, x, y in points:
        rivals = [(a, b) for other, a, b in points if _purpose(other) == _purpose(row)]
        is_beaten = any(a <= x and sign * b <= sign * y and (a, b) != (x, y) for a, b in rivals)
        crowd = sum(abs(mark["x"] - left(x)) < 16 and abs(mark["y"] - top(y)) < 12 for mark in marks)
        lift = (-9 - 6 * crowd, 12 + 6 * crowd)[
            crowd % 2
        ]  # Numbers of close points take turns above and below.
        marks.append(
            {"x": left(x), "y": top(y), "is_beaten": is_beaten, "lift": lift, "number": row["number"]}
            | {"title": f"{row['label']}: {x:.4g}, {y:.4g}"}
        )
    shares = [step / (_TICKS - 1) for step in range(_TICKS)]
    return {
        "marks": marks,
        "x_ticks": [(f"{longest * share:.3g}", left(longest * share)) for share in shares],
        "y_ticks": [(f"{(y := low + (high - low) * share):.4g}", top(y)) for share in shares],
        "width": _WIDTH,
        "height": _HEIGHT,
        "left": _LEFT,
        "bottom": _HEIGHT - _BOTTOM,
    }

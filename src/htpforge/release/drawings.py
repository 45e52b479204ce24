"""Where the marks of the report's two pictures go. The template turns them into SVG."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from htpforge.release.provenance import Task

BOX_HEIGHT, _COLUMN_GAP, _ROW_GAP, _LETTER = 44, 28, 26, 7
_PLOT_WIDTH, _PLOT_HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 240, 56, 10, 24
_RUINED_DB, _NEGLIGIBLE_DB = -10, 100


@dataclass(frozen=True)
class Box:
    stage: str
    caption: str
    x: int
    y: int
    width: int


def draw_stages(tasks: Sequence[Task]) -> dict[str, Any]:
    """One box for each stage, right of all that it needs, and a last one for the bundle."""
    stage_of = {task["name"]: task["stage"] for task in tasks}
    needs: dict[str, set[str]] = {task["stage"]: set() for task in tasks}
    for task in tasks:
        needs[task["stage"]] |= {stage_of[name] for name in task["needs"] if name in stage_of}
    variants = Counter(stage_of.values())
    captions = {
        t["stage"]: t["uses"] + f" ×{variants[t['stage']]}" * (variants[t["stage"]] > 1) for t in tasks
    }
    needs[""], captions[""] = set(needs).difference(*needs.values()), "release"

    depth: dict[str, int] = {}
    ancestors: dict[str, set[str]] = {}
    for stage in TopologicalSorter(needs).static_order():
        depth[stage] = max((depth[need] + 1 for need in needs[stage]), default=0)
        ancestors[stage] = needs[stage].union(*(ancestors[need] for need in needs[stage]))

    boxes: dict[str, Box] = {}
    left = 1
    for column in range(max(depth.values()) + 1):
        wanted = {s: min((boxes[n].y for n in needs[s]), default=1) for s in needs if depth[s] == column}
        width = 16 + _LETTER * max(len(text) for stage in wanted for text in (stage, captions[stage]))
        top = 1
        for stage in sorted(wanted, key=lambda stage: (wanted[stage], stage)):
            boxes[stage] = Box(stage or "bundle", captions[stage], left, max(top, wanted[stage]), width)
            top = boxes[stage].y + BOX_HEIGHT + _ROW_GAP
        left += width + _COLUMN_GAP
    edges = [
        _arrow(boxes[need], boxes[stage])
        for stage in boxes
        for need in sorted(needs[stage])
        if not any(need in ancestors[other] for other in needs[stage])  # A longer way already says so.
    ]
    height = max(box.y for box in boxes.values()) + BOX_HEIGHT + 1
    return {"boxes": list(boxes.values()), "edges": edges, "width": left - _COLUMN_GAP + 1, "height": height}


def _arrow(start: Box, end: Box) -> str:
    x1, y1, x2, y2 = start.x + start.width, start.y + BOX_HEIGHT // 2, end.x, end.y + BOX_HEIGHT // 2
    bend = x2 - _COLUMN_GAP
    return f"M{x1} {y1}H{bend}C{bend + 16} {y1} {bend + 4} {y2} {x2 - 6} {y2}H{x2}m-6 -4l6 4l-6 4"


def plot_layers(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """SQNR against the layers in graph order. Figures beyond the useful range are held at its edge."""
    keys = ("cumulative_db", "weights_db", "activations_db")
    figures = [max(layer[key], _RUINED_DB) for layer in layers for key in keys]
    shown = [db for db in figures if db < _NEGLIGIBLE_DB] or [_NEGLIGIBLE_DB]
    low, high = 10 * math.floor(min(shown) / 10), 10 * math.floor(max(shown) / 10) + 10
    step = (_PLOT_WIDTH - _LEFT) / len(layers)

    def y(db: float) -> float:
        depth = (high - min(max(db, low), high)) / (high - low)
        return round(_TOP + depth * (_PLOT_HEIGHT - _TOP - _BOTTOM), 1)

    marks = [
        {
            "layer": layer,
            "left": round(_LEFT + step * index, 1),
            "x": round(_LEFT + step * (index + 0.5), 1),
            "y": y(layer["cumulative_db"]),
            "dots": {key[:-3]: y(layer[key]) for key in keys[1:] if layer[key] < _NEGLIGIBLE_DB},
        }
        for index, layer in enumerate(layers)
    ]
    ticks = [(db, y(db)) for db in range(low, high + 1, 10 * math.ceil((high - low) / 80))]
    frame = {"width": _PLOT_WIDTH, "height": _PLOT_HEIGHT, "left": _LEFT, "step": round(step, 2)}
    return {"marks": marks, "ticks": ticks, **frame}

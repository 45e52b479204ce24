"""`htpforge graph`: the DAG, drawn in the terminal or written for Graphviz or Mermaid."""

import argparse
import json
from collections.abc import Iterator

from htpforge.cli._repo import add_selection, open_selection

Graph = dict[str, tuple[str, list[str]]]
"""Each node's note and the nodes that it needs, which come before it."""


def configure(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--format", choices=list(_FORMATS), default="text")
    parser.add_argument("--tasks", action="store_true", help="draw each variant, not each stage")


def _text(graph: Graph) -> Iterator[str]:
    """As `git log --graph` does: a lane runs down from each node to the last one that needs it."""
    last_user = {need: name for name, (_, needs) in graph.items() for need in needs}
    lanes: list[str | None] = []
    rows = []
    for name, (_, needs) in graph.items():
        sources = [lanes.index(need) for need in needs]
        ending = [lane for lane in sources if last_user[str(lanes[lane])] == name]
        if not ending and None not in lanes:
            lanes.append(None)
        own = min(ending) if ending else lanes.index(None)
        left, right = min([own, *sources]), max([own, *sources])
        row = ""
        for lane, holder in enumerate(lanes):
            side = 0 if lane == left else 2 if lane == right else 1
            if lane == own:
                row += "●"
            elif lane in sources:
                row += "└┴┘"[side] if lane in ending else "├┼┤"[side]
            else:
                row += "│" if holder else "─" if left < lane < right else " "
            row += "─" if left <= lane < right else " "
        rows.append(row.rstrip())
        for lane in ending:
            lanes[lane] = None
        lanes[own] = name if name in last_user else None
    width, names = max(map(len, rows)), max(map(len, graph))
    for row, (name, (note, needs)) in zip(rows, graph.items(), strict=True):
        yield f"{row:<{width}}  {name:<{names}}  {note}" + (f"  <- {', '.join(needs)}" if needs else "")


def _dot(graph: Graph) -> Iterator[str]:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    yield "digraph pipeline {\n  node [shape=box];"
    for name, (note, needs) in graph.items():
        yield f"  {quoted(name)} [label={quoted(name + chr(10) + note)}];"
        yield from (f"  {quoted(need)} -> {quoted(name)};" for need in needs)
    yield "}"


def _mermaid(graph: Graph) -> Iterator[str]:
    def escaped(text: str) -> str:
        return "".join(f"#{ord(char)};" if char in '"<>#&`' else char for char in text)

    ids = {name: f"n{index}" for index, name in enumerate(graph)}
    yield "flowchart TD"
    for name, (note, needs) in graph.items():
        yield f'  {ids[name]}["{escaped(name)}<br>{escaped(note)}"]'
        yield from (f"  {ids[need]} --> {ids[name]}" for need in needs)


_FORMATS = {"text": _text, "dot": _dot, "mermaid": _mermaid}


def run(args: argparse.Namespace) -> None:
    _, plan, tasks = open_selection(args)
    graph: Graph = {}
    for task in tasks:
        stage = plan.stages[task.stage]
        note = stage["uses"] or "run"
        if args.tasks:
            graph[task.name] = note, task.needs
        elif task.stage not in graph:
            fan = f", {len(plan.variants[task.stage])} by {' x '.join(task.axes)}" if task.axes else ""
            graph[task.stage] = note + fan, stage["needs"]
    print("\n".join(_FORMATS[args.format](graph)))

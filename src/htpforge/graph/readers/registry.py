"""Which function writes out which op. The first paragraph of its docstring goes into the docs' op table."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor
from htpforge.graph.values import array, optional

MICROSOFT = "com.microsoft"

Results = ir.Value | Sequence[ir.Value | None] | None
Reader = Callable[[Editor, ir.Node], Results]
Function = TypeVar("Function", bound=Reader)

READERS: dict[tuple[str, str], Reader] = {}
"""By domain and type, for ops that opset 21 lacks or that no later stage knows."""
EXPANSIONS: dict[str, Reader] = {}
"""For ops of opset 21, once their outputs' shapes are known.

One that returns None leaves the node as it is.
"""


class Blocked(Exception):
    """A node that cannot run on HTP. The message says why, as the end of a sentence about the node."""


def reads(*op_types: str, domains: tuple[str, ...] = (MICROSOFT,)) -> Callable[[Function], Function]:
    def register(reader: Function) -> Function:
        READERS.update({(domain, op_type): reader for domain in domains for op_type in op_types})
        return reader

    return register


def expands(*op_types: str) -> Callable[[Function], Function]:
    def register(reader: Function) -> Function:
        EXPANSIONS.update(dict.fromkeys(op_types, reader))
        return reader

    return register


def given(node: ir.Node, index: int) -> ir.Value:
    value = optional(node, index)
    if value is None:
        raise ValueError(f"its input {index} is missing")
    return value


def known(node: ir.Node, index: int, what: str) -> np.ndarray:
    if (found := array(optional(node, index))) is None:
        raise Blocked(f"its {what} must be constant")
    return found


def is_wanted(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].uses())


def plus(g: Editor, x: ir.Value, *others: ir.Value | None) -> ir.Value:
    """The sum of those that are there."""
    for other in others:
        x = x if other is None else g.op("Add", x, other)
    return x

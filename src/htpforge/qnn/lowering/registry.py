"""Which function lowers which ONNX op."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """`function` takes a Builder, the node's inputs in order and its attributes by keyword."""

    function: Callable[..., Any]
    qnn_ops: tuple[str, ...]

    @property
    def note(self) -> str:
        """The first paragraph of the function's docstring, which is written for the docs' op table."""
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @property
    def attributes(self) -> list[str]:
        return inspect.getfullargspec(self.function).kwonlyargs


LOWERINGS: dict[str, Lowering] = {}


def lowers(*onnx_ops: str, to: str) -> Callable[[Function], Function]:
    """Register a lowering. `to` names the QNN ops it emits, apart from changes of layout and format."""

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(onnx_ops, Lowering(function, tuple(to.split()))))
        return function

    return register

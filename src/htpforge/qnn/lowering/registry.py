"""Which function lowers which ONNX op."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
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

    @cached_property
    def attributes(self) -> list[str]:
        return inspect.getfullargspec(self.function).kwonlyargs


LOWERINGS: dict[str, Lowering] = {}


def lowers(*onnx_ops: str, to: str) -> Callable[[Function], Function]:
    """Register a lowering. `to` names the QNN ops that do its work, without those that prepare the inputs.

    `*` there stands for the QNN op with the ONNX op's name.
    """

    def register(function: Function) -> Function:
        LOWERINGS.update({op: Lowering(function, tuple(to.replace("*", op).split())) for op in onnx_ops})
        return function

    return register

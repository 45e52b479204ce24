"""The table from PIR op names to the functions that convert them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """This use of a known op cannot be converted. The message completes "<op>: ..."."""


class NeedsShapes(Unsupported):
    """The op converts only once the model's input shapes are fixed."""


@dataclass(frozen=True)
class Converter:
    """A function of a builder, the op's operands in order, and its attributes as keyword arguments."""

    function: Callable[..., Any]
    operands: int
    attributes: dict[str, str]  # From Paddle's name to the keyword, which ends in _ if Python reserves it.

    @property
    def note(self) -> str:
        """The docstring's first paragraph, which the op table shows."""
        return " ".join((self.function.__doc__ or "").split("\n\n")[0].split())


CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Function], Function]:
    """Register a function for these ops. It serves their in-place forms (`relu_`) too."""

    def register(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        attributes = {p.name.removesuffix("_"): p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        for name in names:
            CONVERTERS[name] = Converter(function, len(parameters) - len(attributes), attributes)
        return function

    return register

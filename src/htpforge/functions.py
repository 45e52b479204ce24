"""Naming the callables that users give as options: functions, partials and objects."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _innermost(function: Callable[..., Any]) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", None) or _innermost(function).__name__


def function_file(function: Callable[..., Any]) -> Path | None:
    """None for one that is not written in Python."""
    try:
        return Path(inspect.getfile(_innermost(function)))
    except (TypeError, OSError):
        return None

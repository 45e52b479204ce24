"""Imports that a fork server does once, for all the stages that it forks."""

import contextlib
import importlib
import os
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

# These start no thread when they are imported, so they are safe to fork. On macOS, ONNX Runtime loads system
# frameworks that are not.
_LIBRARIES = ["numpy", "onnx", "onnx_ir", *(["onnxruntime"] if sys.platform == "linux" else [])]
FOR_MODELS = (*_LIBRARIES, "numpy.random")
FIRST = frozenset({"numpy", "onnx"})
"""What a server imports that was started before there is a plan."""
# onnx_ir imports sympy at once, which takes most of its time, but uses it only to compute with free sizes.
_SELDOM_USED = ["sympy", "onnx_ir._symbolic_shapes"]


class _Deferred(ModuleType):
    """Stands for a module, and imports it when one of its names is first used."""

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _deferring(names: Collection[str]) -> Iterator[None]:
    """Only imports inside the block get a stand-in. Later ones, such as a stage's own, get the module."""
    stand_ins = {name: _Deferred(name) for name in names if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for stand_in in stand_ins.values():
            stand_in.withdraw()


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """A library's warnings about this machine do not belong on the build's terminal."""
    terminal = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)


def needed_now(libraries: Collection[str]) -> list[str]:
    """What to import before forking a stage whose code names these libraries."""
    return [module for module in _LIBRARIES if module in libraries]


def needed_soon(libraries: Collection[str]) -> list[str]:
    """What to import while that stage runs: one that handles a model is seldom the last to."""
    likely = [*FOR_MODELS, "PIL.Image"] if "onnx" in libraries else []
    return [module for module in likely if module not in sys.modules]


def preload(module: str) -> None:
    """If it fails, so will the stage that needs it, and say why."""
    if module not in sys.modules:
        with contextlib.suppress(Exception), _silence(), _deferring(_SELDOM_USED):
            loaded = importlib.import_module(module)
            if module == "onnx":  # It builds its table of ops when that is first read.
                loaded.defs.has("Add")

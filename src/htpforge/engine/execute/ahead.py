"""The code of built-in stages, which a fork server imports before their turn, while it would only wait."""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from htpforge.engine.execute.preload import FOR_MODELS, preload
from htpforge.pipeline.files import settled_signature, signature


class Ahead:
    """A stage must run the files that its key has hashed. So all this is dropped if one has since changed."""

    def __init__(self, stages: Sequence[str]) -> None:
        self.was_dropped = False
        self._next = dict(pairwise(stages))
        self._signatures: dict[str, str | None] = {}
        self._own: set[str] = set()
        self._pending = {
            stage: self._imports(stage, FOR_MODELS if number else ())
            for number, stage in enumerate(stages)
            if sys.platform == "linux"
        }

    def finish(self, stage: str) -> None:
        """Its turn has come. Its fork would import the rest more slowly, with a stop at each file."""
        for module in self._pending.pop(stage, ()):
            if module not in FOR_MODELS:
                self._import(module)

    def step(self) -> bool:
        """Import one more module. False if none was left."""
        module = next((module for modules in self._pending.values() for module in modules), None)
        if module is not None:
            self._import(module)
        return module is not None

    def check(self, files: Iterable[str]) -> None:
        """Before a fork that runs these."""
        if self._own and any(signature(file) != self._signatures.get(file) for file in files):
            for name in self._own:
                parent, _, last = name.rpartition(".")
                sys.modules.pop(name, None)
                getattr(sys.modules.get(parent), "__dict__", {}).pop(last, None)
            self._own, self._pending, self.was_dropped = set(), {}, True

    def to_warm_up(self, after: str) -> str | None:
        """The stage that is likely to come next, if its module is loaded and has a `warm_up`."""
        stage = self._next.get(after, "")
        return stage if hasattr(sys.modules.get(stage), "warm_up") else None

    def _import(self, module: str) -> None:
        before = set(sys.modules)
        preload(module)
        self._own |= {name for name in sys.modules.keys() - before if name.startswith("htpforge.")}

    def _imports(self, stage: str, libraries: Sequence[str]) -> Iterator[str]:
        if not self._signatures:
            self._sign()
        yield from libraries
        yield stage
        yield from _imported_when_called(stage)

    def _sign(self) -> None:
        import htpforge.schemas
        import htpforge.stages

        for folder in (*htpforge.__path__, *htpforge.schemas.__path__, *htpforge.stages.__path__):
            found = ((top, names) for top, _, names in os.walk(folder) if not top.endswith("__pycache__"))
            files = (f"{top}/{name}" for top, names in found for name in names)
            self._signatures |= {file: settled_signature(file) for file in files}


def _imported_when_called(module: str) -> Iterator[str]:
    """What its stage function imports whatever its options."""
    try:
        spec = importlib.util.find_spec(module)
        tree = ast.parse(Path(spec.origin if spec and spec.origin else "").read_bytes())
    except (OSError, SyntaxError):
        return
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list):
        yield from (node.module for node in function.body if isinstance(node, ast.ImportFrom) and node.module)

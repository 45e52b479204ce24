"""What HTP cannot run of a model, found without building it."""

import contextlib
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from htpforge.graph.simplify import blockers_in
from htpforge.graph.support import Blocker
from htpforge.qnn.lowering import unlowerable


def find_blockers(
    model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any] | None = None
) -> tuple[onnx.ModelProto, list[Blocker]]:
    """The model as simplify would leave it, and the nodes that need the CPU."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return blockers_in(model, shapes, values or {}, unlowerable)

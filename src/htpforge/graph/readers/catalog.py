"""Importing a module registers its ops."""

from htpforge.graph.readers import (  # noqa: F401
    attention,
    fourier,
    functions,
    fused,
    operator_form,
    reductions,
    restored,
    sampling,
    scatter,
    windows,
)
from htpforge.graph.readers.registry import EXPANSIONS, READERS

__all__ = ["EXPANSIONS", "READERS"]

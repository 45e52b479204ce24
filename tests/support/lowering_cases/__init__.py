"""Cases for every lowered op, by family. A family is compiled as one graph."""

from support.lowering_cases.layers import (
    CONVOLUTIONS,
    NORMS,
    POOLS,
    PRODUCTS,
    RECURRENT,
    REDUCTIONS,
    RESAMPLING,
)
from support.lowering_cases.plain import ACTIVATIONS, ELEMENTWISE, LOGIC, SHAPES
from support.lowering_cases.traps import TRAPS

FAMILIES = {
    "traps": TRAPS,
    "resampling": RESAMPLING,
    "recurrent": RECURRENT,
    "elementwise": ELEMENTWISE,
    "logic": LOGIC,
    "activations": ACTIVATIONS,
    "shapes": SHAPES,
    "convolutions": CONVOLUTIONS,
    "pools": POOLS,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "norms": NORMS,
}

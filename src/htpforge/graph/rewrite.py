"""The order of the exact rewrites."""

from htpforge.graph.editor import Editor
from htpforge.graph.passes import (
    activations,
    arithmetic,
    broadcasts,
    duplicates,
    fold_backward,
    fold_forward,
    gates,
    gemm,
    masks,
    moves,
    noops,
    norms,
    pads,
    quantized,
    regions,
    splits,
)

_TIDY = (noops.RULES, arithmetic.RULES, broadcasts.RULES, moves.RULES, quantized.RULES)
# These match small ops that the folds would take apart, so they come first.
_RECOGNISE = (activations.RULES, norms.RULES, masks.RULES)
_FOLD = (
    pads.RULES,
    splits.RULES,
    gemm.RULES,
    fold_backward.RULES,
    gates.RULES,
    fold_forward.SHIFTS,
    fold_forward.SCALES,
)
# Each round shrinks the graph, and real models take two or three.
_MOST_ROUNDS = 20


def rewrite(g: Editor) -> None:
    """Apply the rewrites until none finds anything to do."""
    _tidy(g)
    for group in (_RECOGNISE, _FOLD, (regions.RULES,)):
        for _ in range(_MOST_ROUNDS):
            changes = [g.sweep(rules) for rules in group]
            if not any(changes):
                break
            _tidy(g)


def _tidy(g: Editor) -> None:
    for _ in range(_MOST_ROUNDS):
        changes = [g.sweep(rules) for rules in _TIDY]
        if not duplicates.merge(g) and not any(changes):
            return

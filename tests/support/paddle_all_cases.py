"""Every op case, as `kind/name`. The kind says how Paddle writes it."""

from support import paddle_cases, paddle_layer_cases, paddle_legacy_cases

# Paddle's own translation from legacy to PIR fails on these, or changes their meaning.
_UNTRANSLATABLE = {
    "control_flow",
    "creation",
    "deformable",
    "nms",
    "elementwise",
    "first_interpolations",
    "reductions",
    "scalars",
    "shapes",
    "sorting",
}
_KINDS = {
    "pir": paddle_cases.CASES | paddle_layer_cases.STATIC,
    "layers": paddle_layer_cases.LAYERS,
    "refused": paddle_layer_cases.REFUSED,
    "legacy": paddle_legacy_cases.CASES | {"selections": paddle_layer_cases.selections},
    "translated": {
        name: case for name, case in paddle_legacy_cases.CASES.items() if name not in _UNTRANSLATABLE
    },
}
ALL_CASES = {f"{kind}/{name}": case for kind, cases in _KINDS.items() for name, case in cases.items()}

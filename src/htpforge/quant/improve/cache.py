"""Rescaling a decoder layer's channels where that is free, and the grids of its KV cache."""

from collections.abc import Iterable

import numpy as np

from htpforge.language.forms import cache
from htpforge.language.settings import Settings
from htpforge.model.arrays import Feed
from htpforge.model.encoding import Encoding
from htpforge.model.static import StaticModel
from htpforge.quant.core.assign import Grids
from htpforge.quant.core.ranges import Measured
from htpforge.quant.core.run import CpuSession

MOST_FACTOR = 32
USUAL_PEAKS = 8
"""How far a channel of the MLP may stand out from the median one."""


def evened(net: StaticModel, settings: Settings, layer: int, feeds: Iterable[Feed]) -> StaticModel:
    """The same function. Keys shrink where queries grow, and values and gates where the next weights do."""
    at, s = f"layers.{layer}", settings
    watched = {f"{at}.self_attn.k_turned": 2, f"{at}.self_attn.v_rows": 2, f"{at}.mlp.gated": 0}
    run = CpuSession(net.part(net.nodes[: net.nodes.index(net.producer[f"{at}.mlp.gated"]) + 1], watched))
    found = [
        [np.abs(x).max(axis) for x, axis in zip(run(feed).values(), watched.values(), strict=True)]
        for feed in feeds
    ]
    keys, values, gated = (np.max(each, 0) for each in zip(*found, strict=True))
    out = net.copy()

    def scale(name: str, factors: np.ndarray, *, columns: bool = False) -> None:
        for constant in net.producer[f"{at}.{name}"].inputs[1 : 2 if columns else 3]:
            before = out.constants[constant]
            out.constants[constant] = before * factors.reshape(
                (-1,) if columns or before.ndim == 1 else (-1, 1)
            )

    def for_each_head(factors: np.ndarray) -> np.ndarray:
        return factors.reshape(s.kv_heads, -1).repeat(s.heads // s.kv_heads, 0)

    keys = np.tile(keys.reshape(s.kv_heads, 2, -1).max(1), 2)  # The two of a pair turn into each other.
    if f"{at}.self_attn.k_norm" in net.producer:  # All heads share its gain.
        scale("self_attn.k_norm", factors := _lift(keys.max(0), 1))
        scale("self_attn.q_norm", 1 / factors)
    else:
        scale("self_attn.k_proj", factors := _lift(keys, 1))
        scale("self_attn.q_proj", 1 / for_each_head(factors))
    scale("self_attn.v_proj", factors := _lift(values, 0.5))
    scale("self_attn.o_proj", 1 / for_each_head(factors), columns=True)
    factors = _coarse(np.minimum(USUAL_PEAKS * (np.median(gated) + 1e-20) / (gated + 1e-20), 1) ** 0.5)
    scale("mlp.up_proj", factors)
    scale("mlp.down_proj", 1 / factors, columns=True)
    return out


def _lift(peaks: np.ndarray, strength: float) -> np.ndarray:
    return _coarse(np.minimum((peaks.max() + 1e-20) / (peaks + 1e-20), MOST_FACTOR) ** strength)


def _coarse(factors: np.ndarray) -> np.ndarray:
    return np.exp2(np.floor(4 * np.log2(factors)) / 4).astype(np.float32)


def with_narrow_cache(net: StaticModel, layer: int, grids: Grids, measured: Measured) -> Grids:
    """8 bits, centred, and the same going in and coming out, as Genie needs."""
    grids = grids.copy()
    for old, new in zip(cache(layer, "in"), cache(layer, "out"), strict=True):
        [join] = net.readers[old]
        grid = Encoding.of("uint8", max(*map(abs, measured.ranges[new]), 1e-4) / 127, 128)
        grids.tensors |= dict.fromkeys((old, new, join.outputs[0]), grid)
    return grids

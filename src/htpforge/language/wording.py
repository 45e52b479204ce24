"""accuracy.json's `language` in words, which say where each figure comes from."""

from collections.abc import Mapping
from typing import Any


def perplexity(language: Mapping[str, Any]) -> str:
    found = language["simulated"]
    return f"perplexity {found['perplexity']:.4g} in simulation (float {found['float_perplexity']:.4g})"


def lines(language: Mapping[str, Any], ran_on: str) -> list[str]:
    simulated, confirmed = language["simulated"], language["confirmed"]
    return [
        f"Over {simulated['tokens']} held-out tokens: {perplexity(language)}, KL divergence "
        f"{simulated['kl_divergence']:.3g}, top-1 agreement {simulated['top1_agreement']:.1%}.",
        f"On the {ran_on}, {confirmed['tokens']} tokens in {confirmed['steps']} steps of the "
        f"binaries: KL divergence {confirmed['kl_divergence']:.3g}, "
        f"where the simulation has {confirmed['simulated_kl_divergence']:.3g}. "
        f"Their logits are within {confirmed['sqnr_db_to_simulation']:.1f} dB of the simulation's.",
    ]

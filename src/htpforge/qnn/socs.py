"""The chips that htpforge compiles for, and what each can do. The table itself is socs.json."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from htpforge.errors import UserError, did_you_mean

FIRST_ARCH_WITH_16_BIT_WEIGHTS = 73
STAND_IN = "QCS9100"
FIRST_ARCH_THAT_SHARES, MOST_SHARING_GRAPHS = 73, 64
FIRST_MODERN_ARCH = 73
"""From here on, all chips round a layer's result in one way. Those before have another."""


@dataclass(frozen=True)
class Soc:
    name: str
    id: int
    arch: int
    vtcm_mb: int
    hvx_threads: int
    fp16: bool
    aliases: tuple[str, ...]
    estimates: bool = False  # Whether the compiler gives a latency for it.
    time_ratio: float | None = None  # Published times on real boards, over the stand-in's.

    @property
    def estimated_on(self) -> "Soc":
        return self if self.estimates else find_soc(STAND_IN)

    @property
    def wide_weights(self) -> bool:
        """Whether convolutions and matrix products take 16-bit weights."""
        return self.arch >= FIRST_ARCH_WITH_16_BIT_WEIGHTS

    @property
    def shares_weights(self) -> bool:
        """Between the graphs of a binary. The compiler would do it for any chip."""
        return self.arch >= FIRST_ARCH_THAT_SHARES


@dataclass(frozen=True)
class Target:
    """A chip, and how to compile for it."""

    soc: Soc
    vtcm_mb: int
    optimization: int
    share_weights: bool

    @classmethod
    def of(
        cls, name: str, vtcm_mb: int | None = None, optimization: int = 3, share_weights: bool = False
    ) -> "Target":
        soc = find_soc(name)
        vtcm_mb = soc.vtcm_mb if vtcm_mb is None else vtcm_mb
        check_vtcm(soc, vtcm_mb)
        return cls(soc, vtcm_mb, optimization, share_weights)

    @property
    def estimated_as(self) -> "Target":
        """The nearest for which the compiler gives a latency."""
        soc = self.soc.estimated_on
        return Target(soc, min(self.vtcm_mb, soc.vtcm_mb), self.optimization, share_weights=False)


@cache
def all_socs() -> tuple[Soc, ...]:
    rows = json.loads(Path(__file__).with_name("socs.json").read_text(encoding="utf-8"))
    return tuple(Soc(**{**row, "aliases": tuple(row["aliases"])}) for row in rows)


def find_soc(name: str) -> Soc:
    """By part number or marketing name, whatever the case and spacing."""
    spellings = {spelling: soc for soc in all_socs() for spelling in (soc.name, *soc.aliases)}
    for spelling, soc in spellings.items():
        if _folded(spelling) == _folded(name):
            return soc
    hint = _hint_for_number(name) or _hint_for_name(name, spellings)
    raise UserError(f"Unknown SoC {name!r}. {hint}".strip(), "Run `htpforge socs` to list the known ones.")


def reported_soc(name: str) -> Soc | None:
    """By what a device calls its chip, such as SM8650-AC or SM8550P."""
    return next(
        (soc for soc in all_socs() if re.fullmatch(f"{soc.name}P?(-.*)?", name.strip().upper())), None
    )


def check_sharing(soc: Soc, graphs: int) -> None:
    if graphs > 1 and not soc.shares_weights:
        raise UserError(
            f"{soc.name} is HTP v{soc.arch}, "
            f"and graphs share weights only from v{FIRST_ARCH_THAT_SHARES} on.",
            f"Remove share_weights for {soc.name}.",
        )
    if graphs > MOST_SHARING_GRAPHS:
        raise UserError(
            f"At most {MOST_SHARING_GRAPHS} graphs can share weights, and this binary has {graphs}.",
            "Gather fewer.",
        )


def soc_with_id(soc_id: int) -> Soc | None:
    return next((soc for soc in all_socs() if soc.id == soc_id), None)


def check_vtcm(soc: Soc, vtcm_mb: int) -> None:
    if not 1 <= vtcm_mb <= soc.vtcm_mb:
        raise UserError(
            f"{soc.name} has {soc.vtcm_mb} MB of VTCM, but vtcm_mb asks for {vtcm_mb}.",
            f"Ask for 1 to {soc.vtcm_mb}, or drop vtcm_mb to use all that each chip has.",
        )


def _folded(name: str) -> str:
    return re.sub(r"qualcomm|snapdragon|[\s_®™-]", "", name.lower()).replace("plus", "+")


def _hint_for_name(name: str, spellings: dict[str, Soc]) -> str:
    """A like name is often another chip.

    So one is offered only for a slip that leaves the digits as they are.
    """
    digits = sorted(re.sub(r"\D", "", name))
    marks = re.findall(r"\+|(?<=\d)s", _folded(name))
    alike = [
        each
        for each in spellings
        if sorted(re.sub(r"\D", "", each)) == digits and re.findall(r"\+|(?<=\d)s", _folded(each)) == marks
    ]
    if re.fullmatch(r"[a-z]{2,3}\d{3}", _folded(name)):  # No part number is so short.
        alike += [each for each in spellings if _folded(each)[:-1] == _folded(name)]
    if hint := did_you_mean(name, alike):
        soc = spellings[hint.removeprefix("Did you mean ").removesuffix("?")]
        return f"{hint} That is HTP v{soc.arch}, and its binaries run on no other chip."
    return "A chip with a like name may have another architecture, and cannot stand in for it."


def _hint_for_number(name: str) -> str:
    """Other tools take an architecture or a numeric id, which are easily confused."""
    if arch := re.fullmatch(r"[vV](\d+)", name):
        chips = ", ".join(soc.name for soc in all_socs() if soc.arch == int(arch[1]))
        return f"That is an architecture; name one of its chips: {chips}." if chips else ""
    soc = soc_with_id(int(name)) if name.isdecimal() else None
    return f"Did you mean {soc.name}, whose id that is?" if soc else ""

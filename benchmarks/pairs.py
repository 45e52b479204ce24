"""Every block of blocks.py or token_blocks.py after every other, on the emulator, against ONNX Runtime.

    python benchmarks/pairs.py [--settings N ...] [--first BLOCK ...] [--second BLOCK ...]
    python benchmarks/pairs.py [--triples N] [--moves N] [--seed SEED]

Most of HTP's faults take two neighbours, which random graphs seldom put side by side. It ends with 1 after
any wrong answer, crash or hang.
"""

import argparse
import contextlib
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from types import ModuleType
from typing import NamedTuple

import blocks
import move_blocks
import token_blocks
from hunt import REFUSED, RIGHT, TARGETS, Target, verdicts_for
from random_graph import RandomGraph, Tensor, Unfit


def _binary(op: str, g: RandomGraph, x: Tensor, y: Tensor, **attributes: int) -> Tensor:
    return g.op(op, x, y, **attributes)


BATCH = 16
CHANNELS = 4, 8, 16, 24, 32, 40, 48, 64, 72, 96, 128, 160, 200, 256, 320
SIDES = 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 10, 12, 13, 14, 16, 16, 20, 24, 32, 40
LENGTHS = 8, 15, 16, 25, 32, 48, 64, 100, 128
Chain = tuple[str, ...]
TWINS = {
    **{f"twin-{op.lower()}": partial(_binary, op) for op in ("Add", "Sub", "Mul", "Max")},
    **{f"twin-concat{axis}": partial(_binary, "Concat", axis=axis) for axis in (1, 2, -1)},
    "twin-product": lambda g, x, y: g.op("MatMul", x, blocks.swapped(g, y)),
}
"""Each reads the chain so far, and a second such chain on other values."""


class Setting(NamedTuple):
    soc: str
    precision: str
    shape: tuple[int, ...]
    on_input: bool = False
    on_tokens: bool = False

    @property
    def kit(self) -> ModuleType:
        return token_blocks if self.on_tokens else blocks


SETTINGS = [
    Setting("SM8550", "w8a16", (1, 24, 16, 16)),
    Setting("SM8750", "w8a8", (1, 24, 16)),
    Setting("SM8550", "fp16", (1, 24, 8, 8)),
    Setting("SM8350", "w8a8", (1, 64, 16, 16)),
    Setting("SM8750", "w8a16", (1, 64, 40)),
    Setting("SM8550", "w8a8", (2, 24, 7, 7), on_input=True),
    Setting("SM8550", "w16a16", (1, 40, 10, 12)),
    Setting("SM8350", "w8a16", (2, 16, 12, 20)),
    Setting("SM8650", "w8a16", (1, 96, 5, 22)),
    Setting("SM8650", "w8a16", (1, 72, 6, 6), on_input=True),
    Setting("SM8750", "w8a16", (1, 32, 4, 8)),
    Setting("SM8650", "w8a16", (1, 12, 64), on_tokens=True),
    Setting("SM8750", "w8a8", (1, 17, 48), on_tokens=True),
    Setting("SM8550", "fp16", (2, 10, 32), on_tokens=True),
    Setting("SM8550", "w8a16", (2, 50, 96), on_input=True, on_tokens=True),
    Setting("SM8750", "w16a16", (1, 1, 128), on_tokens=True),
    Setting("SM8350", "w8a16", (1, 32, 40), on_tokens=True),
    Setting("SM8650", "w8a16", (3, 16, 64), on_tokens=True),
]


def graph_of(setting: Setting, chain: Chain, number: int) -> RandomGraph:
    g = RandomGraph(number, setting.precision)
    _grown(g, setting, chain)
    return g


def _grown(g: RandomGraph, setting: Setting, chain: Chain) -> Tensor:
    if not chain:
        return g.real(setting.shape, -1, 1) if setting.on_input else setting.kit.features(g, setting.shape)
    x, name = _grown(g, setting, chain[:-1]), chain[-1]
    if name in TWINS:
        return TWINS[name](g, x, _grown(g, setting, chain[:-1]))
    return (setting.kit.BLOCKS | move_blocks.BLOCKS)[name](g, x)


def try_chains(setting: Setting, chains: list[Chain]) -> dict[Chain, str]:
    """A verdict for each that fits the shape."""
    graphs, target = {}, Target(setting.soc, setting.precision)
    for number, chain in enumerate(chains):
        with contextlib.suppress(Unfit):
            graphs[chain] = graph_of(setting, chain, number)
    with warnings.catch_warnings(action="ignore"):
        return verdicts_for(graphs, target)


def drawn(seed: int) -> tuple[Setting, list[Chain]]:
    """A setting of its own, and a batch of chains of three. Many faults show only at some shapes."""
    draw = random.Random(seed)
    batch, on_tokens = draw.choice([1, 1, 1, 2, 2, 3]), draw.random() < 0.3
    channels, rows, columns, length = (draw.choice(sizes) for sizes in (CHANNELS, SIDES, SIDES, LENGTHS))
    while channels * rows * columns > 16_000:
        rows, columns = draw.choice(SIDES), draw.choice(SIDES)
    shape = (
        (rows * 2 - draw.choice([0, 1]), channels)
        if on_tokens
        else (channels, *draw.choice([[length]] + [[rows, columns]] * 3))
    )
    setting = Setting(*draw.choice(TARGETS), (batch, *shape), draw.random() < 0.2, on_tokens)
    return setting, [tuple(draw.choices(list(setting.kit.BLOCKS), k=3)) for _ in range(BATCH)]


def drawn_moves(seed: int) -> tuple[Setting, list[Chain]]:
    """The same with chains of five moves, often on a batch."""
    draw = random.Random(seed)
    shape = draw.choice([1, 1, 2, 2, 3, 4]), draw.choice(LENGTHS[:7] + SIDES[3:]), draw.choice(CHANNELS[:10])
    setting = Setting(*draw.choice(TARGETS), shape, draw.random() < 0.2, on_tokens=True)
    return setting, [tuple(draw.choices(list(move_blocks.BLOCKS), k=5)) for _ in range(BATCH)]


def pairs_in(setting: Setting, given: argparse.Namespace) -> list[tuple[Setting, list[Chain]]]:
    known = (setting.kit.BLOCKS, given.first), (setting.kit.BLOCKS | TWINS, given.second)
    sides = ([name for name in names if name in (chosen or names)] for names, chosen in known)
    chains: list[Chain] = list(product(*sides))
    return [(setting, chains[start : start + BATCH]) for start in range(0, len(chains), BATCH)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--settings", type=int, nargs="+", default=range(len(SETTINGS)), metavar="N")
    for side in ("--first", "--second"):
        parser.add_argument(
            side, nargs="+", choices=blocks.BLOCKS | token_blocks.BLOCKS | TWINS, metavar="BLOCK"
        )
    parser.add_argument("--triples", type=int, default=0, help="so many batches of chains of three instead")
    parser.add_argument("--moves", type=int, default=0, help="or of chains of five from move_blocks.py")
    parser.add_argument("--seed", type=int, default=0, help="of the first such batch")
    parser.add_argument("--jobs", type=int, default=2)
    given, tally = parser.parse_args(), Counter[str]()
    batches = [drawn(given.seed + number) for number in range(given.triples)]
    batches += [drawn_moves(given.seed + number) for number in range(given.moves)]
    batches = batches or [batch for number in given.settings for batch in pairs_in(SETTINGS[number], given)]
    settings, chains = zip(*batches, strict=True)
    with ProcessPoolExecutor(given.jobs) as pool:
        for setting, verdicts in zip(settings, pool.map(try_chains, settings, chains), strict=True):
            for chain, text in verdicts.items():
                kind = next((each for each in (RIGHT, REFUSED) if text.startswith(each)), "faulty")
                tally[kind] += 1
                if kind == "faulty":
                    print(tuple(setting), " > ".join(chain), text[:200], sep=": ", flush=True)
    print("; ".join(f"{count} {kind}" for kind, count in tally.items()))
    return int(tally["faulty"] > 0)


if __name__ == "__main__":
    sys.exit(main())

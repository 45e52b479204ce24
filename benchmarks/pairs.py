"""Every block of blocks.py after every other, on the emulator, against ONNX Runtime.

    python benchmarks/pairs.py [--settings N ...] [--first BLOCK ...] [--second BLOCK ...] [--triples N]

Most of HTP's faults take two neighbours, which random graphs seldom put side by side. It ends with 1 after
any wrong answer, crash or hang.
"""

import argparse
import contextlib
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import NamedTuple

from blocks import BLOCKS, features
from hunt import REFUSED, RIGHT, Target, verdicts_for
from random_graph import RandomGraph, Unfit

BATCH = 16
Chain = tuple[str, ...]


class Setting(NamedTuple):
    soc: str
    precision: str
    shape: tuple[int, ...]
    on_input: bool = False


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
]


def graph_of(setting: Setting, chain: Chain, number: int) -> RandomGraph:
    g = RandomGraph(number, setting.precision)
    x = g.real(setting.shape, -1, 1) if setting.on_input else features(g, setting.shape)
    for name in chain:
        x = BLOCKS[name](g, x)
    return g


def try_chains(setting: Setting, chains: list[Chain]) -> dict[Chain, str]:
    """A verdict for each that fits the shape."""
    graphs, target = {}, Target(setting.soc, setting.precision)
    for number, chain in enumerate(chains):
        with contextlib.suppress(Unfit):
            graphs[chain] = graph_of(setting, chain, number)
    with warnings.catch_warnings(action="ignore"):
        return verdicts_for(graphs, target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--settings", type=int, nargs="+", default=range(len(SETTINGS)), metavar="N")
    for side in ("--first", "--second"):
        parser.add_argument(side, nargs="+", choices=list(BLOCKS), default=list(BLOCKS), metavar="BLOCK")
    parser.add_argument("--triples", type=int, default=0, help="try so many random chains of three instead")
    parser.add_argument("--jobs", type=int, default=2)
    given, faults = parser.parse_args(), 0
    chains: list[Chain] = list(product(given.first, given.second))
    if given.triples:
        chains = random.Random(0).sample(list(product(given.first, given.second, BLOCKS)), given.triples)
    batches = [chains[start : start + BATCH] for start in range(0, len(chains), BATCH)]
    with ProcessPoolExecutor(given.jobs) as pool:
        for number in given.settings:
            results = pool.map(try_chains, [SETTINGS[number]] * len(batches), batches)
            found = {chain: text for verdicts in results for chain, text in verdicts.items()}
            faulty = {chain: text for chain, text in found.items() if not text.startswith((RIGHT, REFUSED))}
            right = list(found.values()).count(RIGHT)
            counts = f"{right} right; {len(found) - right - len(faulty)} refused; {len(faulty)} faulty"
            lines = (f"  {' > '.join(chain)}: {text[:200]}" for chain, text in faulty.items())
            print(f"{number} {tuple(SETTINGS[number])}: {counts}", *lines, sep="\n", flush=True)
            faults += len(faulty)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())

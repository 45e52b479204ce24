"""Random graphs of every lowered op, through the whole chain and on the emulator, against ONNX Runtime.

    python benchmarks/hunt.py [--first 0] [--count 3000] [--jobs 2] [--show SEED ...]

A seed decides a graph, its precision and its chip; random_graph.py says what high seeds change. Ten graphs
share a compile, and those of a compile that fails are tried alone. It ends with 1 after any wrong answer,
crash or hang.
"""

import argparse
import contextlib
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
from random_graph import SAMPLES, RandomGraph, Tensor, model_of, rms
from random_ops import grow

from htpforge import UserError
from htpforge.errors import BuildWarning
from htpforge.graph.simplify import simplify
from htpforge.qnn.checks import check_fits
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.qnn.lowering import lower
from htpforge.qnn.socs import find_soc
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import emulate
from htpforge.samples.store import write_samples

BATCH = 10
PATIENCE = 120
TARGETS = [
    *((soc, precision) for soc in ("SM8550", "SM8750") for precision in ("w8a8", "w8a16", "w16a16", "fp16")),
    ("SM8350", "w8a8"),  # v68 has neither 16-bit weights nor fp16.
    ("SM8350", "w8a16"),
]
NOISE_ALLOWED, ERROR_ALLOWED = 4, 0.03
"""A right output is off by at most so many times its expected noise, plus this share of its size."""
RIGHT, VARIES, REFUSED = "right", "right, but its bytes vary", "refused"
Label = TypeVar("Label")


class Target(NamedTuple):
    soc: str
    precision: str
    layout: str = "channel_last"
    compiles_again: bool = False


def target_of(seed: int) -> Target:
    batch = seed // BATCH
    return Target(*TARGETS[batch % len(TARGETS)], "channel_last" if batch % 3 else "source", batch % 7 == 0)


def source_of(graphs: list[RandomGraph], outputs: list[Tensor]) -> tuple[onnx.ModelProto, list[dict]]:
    nodes, read = [], {x.name for x in outputs}
    given = {x.name for g in graphs for x in g.inputs}
    for node in reversed([node for g in graphs for node in g.nodes]):
        if (read - given).intersection(node.output):
            nodes.insert(0, node)
            read.update(node.input)
    inputs = [x for g in graphs for x in g.inputs if x.name in read]
    feeds = [{x.name: np.asarray(x.exact[index]) for x in inputs} for index in range(SAMPLES)]
    constants = {name: value for g in graphs for name, value in g.constants.items() if name in read}
    return model_of(nodes, feeds[0], [x.name for x in outputs], constants), feeds


def lowered(graphs: list[RandomGraph], outputs: list[Tensor], target: Target):
    (source, feeds), (soc, precision, layout, _) = source_of(graphs, outputs), target
    with warnings.catch_warnings(action="error", category=BuildWarning):  # It warns of a wrong rewrite.
        static = simplify(source)
    feeds = [{x.name: feed[x.name] for x in static.graph.input} for feed in feeds]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        samples = write_samples(Path(folder), list(feeds[0]), [(str(i), f) for i, f in enumerate(feeds)], [])
        quantized = calibrate(static, samples.calibration, precision=precision, recipe="fast", soc=soc)
    return lower(quantized, name="random", io_layout=layout), feeds


def fault_in(x: Tensor, found: np.ndarray) -> str:
    if not x.is_real:
        return "" if np.array_equal(found, x.exact) else f"{x.name} has other integers"
    error, allowed = (
        rms(found - x.exact),
        NOISE_ALLOWED * rms(x.noisy - x.exact) + ERROR_ALLOWED * rms(x.exact),
    )
    return (
        ""
        if error <= allowed
        else f"{x.name} is off by {error / rms(x.exact):.0%}, of {allowed / rms(x.exact):.0%}"
    )


def verdict(graphs: list[RandomGraph], seed: int, outputs: list[Tensor] | None = None) -> str:
    return verdict_for(graphs, target_of(seed), outputs)


def verdict_for(graphs: list[RandomGraph], target: Target, outputs: list[Tensor] | None = None) -> str:
    outputs, soc = outputs or [x for g in graphs for x in g.ends()], target.soc
    right = RIGHT
    try:
        try:
            graph, feeds = lowered(graphs, outputs, target)
            check_fits(graph, find_soc(soc))
        except UserError as error:
            by_name = "cannot be lowered" in error.message or f"{soc} has no" in error.message
            return f"{REFUSED if by_name else 'failed'}: {' '.join(error.message.split())}"
        with warnings.catch_warnings(action="ignore", category=BuildWarning):
            results = emulate(graph, feeds, soc=soc, limit=PATIENCE)
            if target.compiles_again and len({compile_graphs([graph], soc=soc) for _ in range(3)}) > 1:
                right = VARIES
    except Exception as error:
        return f"failed: {type(error).__name__}: {' '.join(str(error).split())}"
    faults = (fault_in(x, np.stack([result[x.name] for result in results])) for x in outputs)
    return "; ".join(filter(None, faults)) or right


def verdicts_for(graphs: dict[Label, RandomGraph], target: Target) -> dict[Label, str]:
    """They share a compile, and are tried alone if that fails."""
    if not graphs or (together := verdict_for(list(graphs.values()), target)) == RIGHT:
        return dict.fromkeys(graphs, RIGHT)
    alone = {label: verdict_for([graph], target) for label, graph in graphs.items()}
    if together != VARIES and set(alone.values()) == {RIGHT}:
        alone[next(iter(alone))] = f"only with the others of its batch: {together}"
    return alone


def try_batch(seeds: range) -> dict[int, str]:
    target = target_of(seeds[0])
    return verdicts_for({seed: grow(seed, target.precision) for seed in seeds}, target)


def show_smallest(seed: int) -> None:
    """Print the least part of a graph that still goes wrong, and what it is lowered to."""
    g = grow(seed, target_of(seed)[1])

    def fails(outputs: list[Tensor]) -> bool:
        return verdict([g], seed, outputs) != RIGHT

    outputs = next(([x] for x in g.tensors if fails([x])), g.ends())
    for x in reversed(g.tensors):
        makers = [node for node in source_of([g], outputs)[0].graph.node if x.name in node.output]
        if x not in outputs and makers and len(makers[0].output) == 1:
            g.inputs.append(x)
            if not fails(outputs):
                g.inputs.pop()
    print(verdict([g], seed, outputs)[:600])
    for node in source_of([g], outputs)[0].graph.node:
        print(" ", onnx.helper.printable_node(node).replace(g.prefix, ""))
    with contextlib.suppress(UserError):
        graph = lowered([g], outputs, target_of(seed))[0]
        for step in graph.nodes:
            settings = {
                name: v.value if hasattr(v, "value") else v.data.tolist() for name, v in step.params.items()
            }
            ports = [
                " ".join(_described(graph.tensors[n]) for n in side) for side in (step.inputs, step.outputs)
            ]
            print("   ", step.type, *ports[:1], "->", *ports[1:], settings or "")


def _described(tensor) -> str:
    grid = f"({tensor.encoding.step:.3g},{tensor.encoding.zero})" if tensor.encoding else ""
    return f"{'const:' * (tensor.data is not None)}{tensor.dtype.numpy}{list(tensor.shape)}{grid}".replace(
        " ", ""
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="a multiple of 10")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--show", type=int, nargs="+", metavar="SEED", help="cut these down to their faults")
    arguments = parser.parse_args()
    if arguments.show:
        for seed in arguments.show:
            print(seed, *target_of(seed)[:2], end=" ")
            show_smallest(seed)
        return 0
    end, tally = arguments.first + arguments.count, Counter[str]()
    batches = [range(start, min(start + BATCH, end)) for start in range(arguments.first, end, BATCH)]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for verdicts in pool.map(try_batch, batches):
            for seed, found in verdicts.items():
                tally[
                    found if found in (RIGHT, VARIES) else REFUSED if found.startswith(REFUSED) else "faulty"
                ] += 1
                if found != RIGHT:
                    print(seed, *target_of(seed)[:2], found[:400], flush=True)
    print("; ".join(f"{count} {what}" for what, count in tally.items()))
    return int(tally["faulty"] > 0)


if __name__ == "__main__":
    sys.exit(main())

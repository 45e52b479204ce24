"""ONNX's own node tests, each built at w8a16 and run on the emulator against the test's expected outputs.

    python benchmarks/node_tests.py [--only REGEX] [--save docs/node-tests.json]

It takes the tests of float inference ops with fixed shapes. Weights, axes and other settings become
constants, and the test's own inputs are the calibration sample.
"""

import argparse
import json
import math
import multiprocessing
import re
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from htpforge.errors import UserError
from htpforge.graph.simplify import simplify
from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import emulate
from htpforge.samples.store import write_samples

LEAST_DB = 25
NOT_INFERENCE = re.compile("training|_expanded|bernoulli|random")
NOT_FIXED = {"Compress", "NonMaxSuppression", "NonZero", "Unique", "If", "Loop", "Scan", "Range"}
NOT_FLOAT = re.compile("Cast.*|.*Quantize.*|BitCast|Shape|Size|Optional.*|Sequence.*")
# Of these ops only the first input is data, or the first so many. Of the others, all float inputs are.
DATA_INPUTS = dict.fromkeys(
    """BatchNormalization CausalConvWithState Clip Conv ConvTranspose Dropout GRU Gemm GroupNormalization
    InstanceNormalization LSTM LayerNormalization OneHot PRelu Pad RMSNormalization RNN Resize STFT Upsample
    NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss RotaryEmbedding""".split(),  # noqa: SIM905
    1,
) | {"DeformConv": 1}
PLAIN = ("float32", "int64", "int32", "bool")


@cache
def cases() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None) if _is_wanted(case)}


def _is_wanted(case: Any) -> bool:
    node, (inputs, outputs) = case.model.graph.node[0], case.data_sets[0]
    arrays = [*inputs, *outputs]
    return (
        not (node.domain or node.op_type in NOT_FIXED or NOT_FLOAT.fullmatch(node.op_type))
        and not NOT_INFERENCE.search(case.name)
        and all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in PLAIN for x in arrays)
        and any(x.dtype == np.float32 for x in inputs[:2])
        and all(x.size for x in (inputs[0], *outputs))
    )


def prepared(case: Any) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    graph, count = model.graph, DATA_INPUTS.get(model.graph.node[0].op_type, 99)
    for index, (value, array) in enumerate(zip(list(graph.input), case.data_sets[0][0], strict=True)):
        if index == 0 or (index < count and array.dtype.kind == "f"):
            feed[value.name] = np.asarray(array)
        else:
            graph.input.remove(value)
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    return model, feed


def decibels(expected: np.ndarray, found: np.ndarray) -> float:
    if expected.shape != found.shape or (expected.dtype.kind != "f" and (expected != found).any()):
        return -math.inf
    noise, signal = (float(np.square(x, dtype=float).sum()) for x in (expected - found * 1.0, expected))
    return (
        math.inf
        if noise < 1e-10
        else 10 * math.log10(signal / noise)
        if signal > 0 < noise < math.inf
        else -math.inf
    )


def outcome(name: str) -> tuple[str, str]:
    """`right`, `refused` by htpforge, or what must not happen: `wrong`, `late` or `crash`.

    Then the details.
    """
    case, stage = cases()[name], "refused"
    model, feed = prepared(case)
    try:
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            static = simplify(model)
            feed = {value.name: feed[value.name] for value in static.graph.input}
            samples = write_samples(Path(folder), list(feed), [("the test's input", feed)], []).calibration
            graph = lower(calibrate(static, samples, recipe="fast"), name="test")
            stage = "late"
            [found] = emulate(graph, [feed], limit=60)
    except UserError as error:
        return stage, " ".join(error.message.split())
    except Exception as error:
        return "crash", repr(error)
    pairs = zip(model.graph.output, case.data_sets[0][1], strict=True)
    least = min(decibels(np.asarray(array), found[value.name]) for value, array in pairs)
    return "right" if least >= LEAST_DB else "wrong", f"{least:.0f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for docs/make_qnn_ops.py")
    given = parser.parse_args()
    names = sorted(name for name in cases() if re.search(given.only, name))
    ops: dict[str, dict[str, Any]] = {}
    with multiprocessing.get_context("fork").Pool() as pool:
        for name, (kind, details) in zip(names, pool.imap(outcome, names), strict=True):
            entry = ops.setdefault(cases()[name].model.graph.node[0].op_type, {"right": 0})
            if kind == "right":
                entry["right"] += 1
            else:
                entry.setdefault(kind, []).append(name.removeprefix("test_"))
                print(f"{name}: {kind}: {details[:230]}", flush=True)
    counts = Counter({"right": sum(entry["right"] for entry in ops.values())})
    counts.update(kind for entry in ops.values() for kind in entry if kind != "right" for _ in entry[kind])
    print(f"{counts['right'] / len(names):.1%} of {len(names)}: {dict(counts)}")
    if given.save:
        rows = ",\n".join(f"{json.dumps(op)}: {json.dumps(entry)}" for op, entry in sorted(ops.items()))
        given.save.write_text(f'{{"onnx": "{onnx.__version__}", "ops": {{\n{rows}\n}}}}\n')


if __name__ == "__main__":
    main()

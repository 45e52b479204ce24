"""Golden pairs: an input for a graph, and what the emulator gives for it, as the binary's own bytes."""

import math
import zlib

import numpy as np

from htpforge.model.arrays import Feed
from htpforge.qnn.compile.context import Info

LEAST_DB = 40
"""How close a device's reals must be to the emulator's. Its integers and booleans must be equal."""


def made_up(graph: Info) -> Feed:
    """By the binary's names. Integers are 0 or 1, which suits masks and any table's indices.

    It comes from whole numbers of the one generator whose stream NumPy keeps, so it is the same everywhere.
    """
    feed = {}
    for number, port in enumerate(graph["inputs"]):
        random, dtype = np.random.RandomState(zlib.crc32(b"%d" % number)), np.dtype(port["dtype"])
        if port["encoding"]:  # The middle half of its range.
            limits = np.iinfo(port["dtype"])
            quarter = (limits.max - limits.min) // 4
            values = random.randint(limits.min + quarter, limits.max - quarter, port["shape"], np.int64)
        else:
            values = random.randint(0, 257 if dtype.kind == "f" else 2, port["shape"], np.int64)
        feed[port["name"]] = np.asarray(values / 128 - 1 if dtype.kind == "f" else values).astype(dtype)
    return feed


def difference(port: Info, expected: np.ndarray, found: np.ndarray) -> tuple[bool, str]:
    """Whether a stored output is close enough, and how close in words."""
    if expected.tobytes() == found.tobytes():
        return True, "identical"
    if not port["encoding"] and expected.dtype.kind != "f":
        return False, f"{np.count_nonzero(expected != found)} of {expected.size} values differ"
    offset = port["encoding"]["offset"] if port["encoding"] else 0
    signal, noise = (
        float(np.square(x).sum()) for x in (expected + float(offset), expected.astype(float) - found)
    )
    decibels = (
        10 * math.log10(signal / noise) if 0 < signal < math.inf and 0 < noise < math.inf else -math.inf
    )
    return decibels >= LEAST_DB, f"{decibels:.1f} dB from the emulator's"

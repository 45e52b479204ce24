"""Fourier transforms, as products with a constant matrix."""

import math

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, float32
from htpforge.graph.readers.registry import Blocked, Results, expands, known, reads
from htpforge.graph.values import attribute, first, optional, rank, shape

LONGEST = 4096


def _turns(rows: int, columns: int, length: int) -> np.ndarray:
    if length > LONGEST:
        raise Blocked(f"its length is {length}, and the longest that becomes a matrix is {LONGEST}")
    return np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / length)


def _in_reals(matrix: np.ndarray, parts_in: int, parts_out: int = 2) -> np.ndarray:
    """For rows in which each real part is followed by its imaginary one, if there is one."""
    both = np.stack([matrix, 1j * matrix][:parts_in], 1)
    return float32(np.stack([both.real, both.imag][:parts_out], -1).reshape(len(matrix) * parts_in, -1))


@reads("DFT", domains=("",))
def dft(g: Editor, node: ir.Node) -> Results:
    """A matrix product, up to a length of 4096."""
    x, is_inverse, is_half = first(node), attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    axis = (int(known(node, 2, "axis").item()) if optional(node, 2) else -2) % rank(x)
    size, is_real = shape(x)[axis], is_inverse and is_half
    length = int(known(node, 1, "length").item()) if optional(node, 1) else 2 * size - 2 if is_real else size
    rows = min(size, length // 2 + 1 if is_real else length)
    matrix = _turns(rows, length // 2 + 1 if is_half and not is_real else length, length)
    if is_inverse:
        matrix = matrix.conj() / length
    if is_real:  # Each bin stands for its mirror image too.
        matrix[1 : (length + 1) // 2] *= 2
    order = [*(other for other in range(rank(x) - 1) if other != axis), axis, rank(x) - 1]
    moved = g.transpose(g.cut(x, axis, 0, rows), order)
    y = g.op(
        "MatMul", g.reshape(moved, [-1, rows * shape(x)[-1]]), _in_reals(matrix, shape(x)[-1], 2 - is_real)
    )
    return g.transpose(g.reshape(y, [*shape(moved)[:-2], -1, 2 - is_real]), np.argsort(order))


@expands("STFT")
def stft(g: Editor, node: ir.Node) -> Results:
    """A matrix product, for a constant window of up to 4096."""
    x, hop, (batch, frames, bins, _) = first(node), int(known(node, 1, "step").item()), shape(node.outputs[0])
    window = known(node, 2, "window") if optional(node, 2) else np.ones(known(node, 3, "length").item())
    x = g.reshape(x, [batch, shape(x)[1], -1])
    (_, size, parts), spanned = shape(x), math.ceil(len(window) / hop)
    needed = (frames + spanned - 1) * hop  # A frame is some whole hops, of which the last may overhang.
    x = g.cut(x, 1, 0, needed) if needed <= size else g.op("Pad", x, [0, 0, 0, 0, needed - size, 0])
    hops = g.reshape(x, [batch, -1, hop * parts])
    framed = g.op("Concat", *(g.cut(hops, 1, start, start + frames) for start in range(spanned)), axis=2)
    matrix = np.pad(
        window[:, None] * _turns(len(window), bins, len(window)), [(0, -len(window) % hop), (0, 0)]
    )
    return g.reshape(g.op("MatMul", framed, _in_reals(matrix, parts)), shape(node.outputs[0]))

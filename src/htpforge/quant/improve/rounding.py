"""The arithmetic of fitting one layer: least squares, then rounding that makes up for its own errors.

Every array has the layer's groups as its first axis. The rounding is GPTQ's (Frantar et al., 2022).
"""

from dataclasses import dataclass

import numpy as np

BLOCK = 32

REFIT_CAUTION = 8  # a refit learns from the noise of few samples, so it is damped this much more
MOST_DOUBT = 0.2  # in rounding, since even a few columns show the outliers that make most of its error


@dataclass
class Moments:
    """Sums over columns x of a layer's quantized inputs, and the errors e of its float weights on them.

    With several `slices` of the inputs, each is a group of its own in `xx`, and there is no `ex`.
    """

    slices: int = 1
    count: int = 0
    x: np.ndarray | float = 0.0
    e: np.ndarray | float = 0.0
    xx: np.ndarray | float = 0.0
    ex: np.ndarray | float = 0.0

    def add(self, columns: np.ndarray, errors: np.ndarray) -> None:
        parts = _sliced(columns, self.slices)
        self.count += columns.shape[2]
        self.x += columns.sum(2, np.float64, keepdims=True)
        self.e += errors.sum(2, np.float64, keepdims=True)
        self.xx += (parts @ parts.swapaxes(1, 2)).astype(np.float64)
        if self.slices == 1:
            self.ex += (errors @ columns.swapaxes(1, 2)).astype(np.float64)


def _sliced(values: np.ndarray, slices: int, fill: int = 0) -> np.ndarray:
    """From [group, input, any] to [group and slice, input, any]. The last slice is filled up."""
    groups, inputs, count = values.shape
    if missing := -inputs % slices:
        values = np.pad(values, [(0, 0), (0, missing), (0, 0)], constant_values=fill)
    return values.reshape(groups * slices, -1, count)


class Fit:
    """What a layer's inputs say about its weights. With a bias, that takes care of the means."""

    def __init__(self, moments: Moments, *, has_bias: bool) -> None:
        self._slices = moments.slices
        self._mean_input = np.asarray(moments.x) / moments.count
        self._mean_error = np.asarray(moments.e) / moments.count
        gram, self._cross = np.asarray(moments.xx) / moments.count, np.asarray(moments.ex) / moments.count
        power = np.einsum("gii->gi", gram).copy()
        if has_bias:
            means = _sliced(self._mean_input, self._slices)
            gram -= means * means.swapaxes(1, 2)
            self._cross = self._cross - self._mean_error * self._mean_input.swapaxes(1, 2)
        # The fewer columns there are for each weight, the less their correlations are to be trusted.
        diagonal = np.einsum("gii->gi", gram)
        doubt = 0.003 + power.shape[1] / moments.count
        variances = np.maximum(diagonal, 0)
        spread, floor = variances + 0.05 * variances.mean(1, keepdims=True), 1e-5 * power + 1e-20
        self._ridge = doubt * spread + floor
        diagonal += min(doubt, MOST_DOUBT) * spread + max(doubt / MOST_DOUBT, 1) * floor
        self._gram = gram
        try:
            self._factorize()
        except np.linalg.LinAlgError:  # Inputs that hardly vary leave only float32's rounding of their power.
            self._ridge += 0.03 * power
            diagonal += 0.03 * power
            self._factorize()

    def _factorize(self) -> None:
        """With the inputs from the strongest down, gram = U U^T for an upper triangular U."""
        self._order = np.argsort(-np.einsum("gii->gi", self._gram).mean(0), kind="stable")
        backwards = self._order[::-1]
        self._upper = np.linalg.cholesky(self._gram[:, backwards][:, :, backwards])[:, ::-1, ::-1]

    def correction(self) -> np.ndarray:
        """The change of the weights that best undoes the errors made upstream."""
        if self._slices > 1:  # Each would undo all of them.
            return np.zeros((*self._mean_error.shape[:2], self._mean_input.shape[1]))
        gram = self._gram.copy()
        np.einsum("gii->gi", gram)[...] += REFIT_CAUTION * self._ridge
        return np.linalg.solve(gram, self._cross.swapaxes(1, 2)).swapaxes(1, 2)

    def bias_correction(self, change: np.ndarray) -> np.ndarray:
        """The change of the bias that leaves no mean error, once the weights have changed by `change`."""
        return (self._mean_error - change @ self._mean_input).ravel()

    def round(
        self, steps: np.ndarray, low: int, high: int, units: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whole numbers for weights given in steps, and the squared error that each row then makes.

        Inputs are taken from the strongest down, and the weights still to come absorb each one's error.
        With `units`, one for each block of inputs, a weight is from `low` to `high` times its block's.
        """
        groups, rows, inputs = steps.shape
        if units is not None and self._slices > 1:
            units = units.repeat(inputs // units.shape[-1], -1).reshape(steps.shape)
            units = _sliced(units.swapaxes(1, 2), self._slices, 1).swapaxes(1, 2)
        whole, loss = self._round(_sliced(steps.swapaxes(1, 2), self._slices), low, high, units)
        whole = whole.reshape(groups, -1, rows)[:, :inputs]
        return whole.swapaxes(1, 2), loss.reshape(groups, -1, rows).sum(1)

    def _round(
        self, steps: np.ndarray, low: int, high: int, units: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For steps as [group, input, row]."""
        order, upper = self._order, self._upper
        pivots = np.einsum("gii->gi", upper)
        feedback = np.ascontiguousarray((upper / pivots[:, None, :]).swapaxes(1, 2))
        wanted = np.ascontiguousarray(steps[:, order])
        errors, loss = np.zeros_like(wanted), np.zeros_like(wanted[:, 0])
        for start in range(0, len(order), BLOCK):
            block = slice(start, start + BLOCK)
            carried = wanted[:, block] + feedback[:, block, :start] @ errors[:, :start]
            for index in range(start, min(start + BLOCK, len(order))):
                recent = feedback[:, index, None, start:index] @ errors[:, start:index]
                target = carried[:, index - start] + recent[:, 0]
                unit = 1 if units is None else units[..., order[index] * units.shape[-1] // len(order)]
                whole = np.clip(np.rint(target / unit), low, high) * unit
                errors[:, index] = wanted[:, index] - whole
                loss += np.square((target - whole) * pivots[:, index, None])
        return np.rint(wanted - errors)[:, np.argsort(order)], loss

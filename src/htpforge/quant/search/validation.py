"""What `precision: auto` takes a candidate's SQNR to be, from calibration samples alone.

One close call can cost a probability 10 dB, so a few samples say little. The figure therefore rests on many,
those that the weights were fitted on included. The others, and the emulator, check that it does not flatter.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from htpforge.errors import UserError
from htpforge.evaluation.evaluate import Case, Evaluation
from htpforge.model.arrays import Feed
from htpforge.qnn.compile.estimate import estimate
from htpforge.qnn.graph import Graph
from htpforge.qnn.lowering import lower
from htpforge.qnn.socs import Target
from htpforge.quant.core.run import CpuSession, decibels, energy
from htpforge.quant.formats.export import to_qdq
from htpforge.quant.measure.parts import pieces
from htpforge.quant.measure.simulate import simulated
from htpforge.quant.search.recipes import Calibrator, Quantized
from htpforge.runners.emulator import emulate
from htpforge.samples.store import Split, evenly_spaced

SIMULATED_SAMPLES = 128, 512  # the second with a task, whose metric moves a whole answer at a time
CHECKED_SAMPLES = 6, 16  # the least, for which fitted ones fill in, and the most
MARGIN_DB = 3  # other samples will score a little differently
MARGIN_SAMPLES = 24  # with more, that least margin falls as their square root


@dataclass(frozen=True)
class ValidationScore:
    """`energies` has the signal and the noise of each output, as [sample, 2, output]."""

    energies: np.ndarray
    checked: list[int]
    cases: Sequence[Case] = ()  # with a task

    @property
    def overall_db(self) -> float:
        return _worst_db(self.energies)

    @property
    def checked_db(self) -> float:
        return _worst_db(self.energies[self.checked])

    @property
    def assured_db(self) -> float:
        """What new samples should reach. The margin is two standard errors of the noise, if that is more."""
        count, signal, noise = len(self.energies), self.energies[:, 0], self.energies[:, 1]
        least = 10 ** (MARGIN_DB * min(math.sqrt(MARGIN_SAMPLES / count), 1) / 10)
        bound = np.maximum(least * noise.mean(0), noise.mean(0) + 2 * noise.std(0) / math.sqrt(count))
        return min(*map(decibels, signal.mean(0), bound), self.checked_db)


class Validator:
    def __init__(self, calibrator: Calibrator, evaluation: Evaluation | None = None) -> None:
        self._evaluation = evaluation
        self._calibrator, self._exact = calibrator, CpuSession(calibrator.net)
        self._samples = calibrator.samples.spread(SIMULATED_SAMPLES[evaluation is not None])
        spare = set(calibrator.spare.files)
        unseen = [index for index, file in enumerate(self._samples.files) if file in spare]
        fitted = [index for index, file in enumerate(self._samples.files) if file not in spare]
        least, most = CHECKED_SAMPLES
        self._checked = [unseen[i] for i in evenly_spaced(len(unseen), most)]
        self._checked += [fitted[i] for i in evenly_spaced(len(fitted), max(least - len(unseen), 0))]

    def simulate(self, candidate: Quantized) -> ValidationScore:
        run = CpuSession(simulated(candidate.net, candidate.grids))
        energies, cases = self._compare(range(len(self._samples)), map(run, self._samples), "simulating")
        checked = list(self._checked)
        if len(self._samples) > 2 * len(checked):  # Among so few, the worst would weigh too much.
            checked.remove(max(checked, key=_harm(energies).__getitem__))
        score = ValidationScore(energies, checked, cases)
        print(
            f"In simulation, {len(energies)} calibration samples give {score.overall_db:.1f} dB, and the "
            f"{len(checked)} for the check {score.checked_db:.1f} dB. "
            f"With a margin, that is {score.assured_db:.1f} dB."
        )
        if self._evaluation:
            print(f"The task's first metric is worse by {self._evaluation.drop(cases):.4f}.")
        return score

    def microseconds(self, candidate: Quantized) -> int:
        """By the compiler's estimate; 0 if it gives none."""
        try:
            return estimate(lowered(candidate), Target.of(candidate.prepared.scheme.soc.name)).microseconds
        except UserError:
            return 0

    def _on_emulator(self, candidate: Quantized, indices: Sequence[int]) -> tuple[np.ndarray, list[Case]]:
        self._calibrator.progress("confirming on the emulator", 0, len(indices))
        results = emulate(
            lowered(candidate), self._samples.pick(indices), soc=candidate.prepared.scheme.soc.name
        )
        return self._compare(indices, results, "confirming on the emulator")

    def emulated_drop(self, candidate: Quantized, score: ValidationScore) -> float:
        """Over all samples, with the emulator's answers for those of the check."""
        assert self._evaluation
        others = [case for case in score.cases if case.index not in self._checked]
        drop = self._evaluation.drop(others + self._on_emulator(candidate, self._checked)[1])
        print(f"With {len(self._checked)} of the answers from the emulator, it is worse by {drop:.4f}.")
        return drop

    def emulate(self, candidate: Quantized, score: ValidationScore) -> float:
        """The emulator's figure, or the overall one less the emulator's usual loss if that is lower."""
        energies, _ = self._on_emulator(candidate, score.checked)
        losses = np.median((energies[:, 1] + 1e-30) / (score.energies[score.checked, 1] + 1e-30), axis=0)
        overall_db = _worst_db(score.energies * np.stack([np.ones_like(losses), losses]))
        emulated_db = _worst_db(energies)
        print(f"On the emulator they give {emulated_db:.1f} dB, which suggests {overall_db:.1f} dB for all.")
        return min(emulated_db, overall_db)

    def telling(self, score: ValidationScore, count: int) -> Split:
        """Samples to find sensitive layers on: half of them the worst, which make most of the error."""
        ranked = np.argsort(-_harm(score.energies), kind="stable").tolist()
        worst, rest = ranked[: count // 2], ranked[count // 2 :]
        return self._samples.pick(worst + [rest[i] for i in evenly_spaced(len(rest), count - len(worst))])

    def _compare(
        self, indices: Sequence[int], results: Iterable[Feed], label: str
    ) -> tuple[np.ndarray, list[Case]]:
        rows, cases = [], []
        for index, actual in zip(indices, results, strict=True):
            expected = self._exact(feed := self._samples[index])
            if self._evaluation:
                cases += self._evaluation.cases(index, self._samples.sources[index], feed, expected, actual)
            names = [name for name, value in expected.items() if value.dtype.kind == "f"] or list(expected)
            wanted, got = (
                [
                    x.astype(np.float64)
                    for name in names
                    for x in pieces(self._calibrator.parts, name, each[name])
                ]
                for each in (expected, actual)
            )
            rows.append([(energy(a), energy(a - b)) for a, b in zip(wanted, got, strict=True)])
            self._calibrator.progress(label, len(rows), len(indices))
        return np.swapaxes(rows, 1, 2), cases


def lowered(candidate: Quantized) -> Graph:
    return lower(to_qdq(candidate.net, candidate.grids).to_onnx(), name="model")


def _harm(energies: np.ndarray) -> np.ndarray:
    """Each sample's noise as a share of the mean signal, in the output where that is greatest."""
    return (energies[:, 1] / (energies[:, 0].mean(0) + 1e-30)).max(1)


def _worst_db(energies: np.ndarray) -> float:
    return min(decibels(signal, noise) for signal, noise in energies.sum(0).T)

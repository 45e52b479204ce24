"""`precision: auto`: the narrowest mix of precisions that reaches an SQNR or keeps a task's metric."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from htpforge.api import OptionError
from htpforge.evaluation.evaluate import Evaluation
from htpforge.model.arrays import Feed
from htpforge.model.encoding import Encoding
from htpforge.quant.core import ops
from htpforge.quant.core.run import CpuSession
from htpforge.quant.core.scheme import PRECISIONS, Scheme
from htpforge.quant.measure.cost import added_bytes, added_time
from htpforge.quant.measure.sensitivity import Probe, noise_of
from htpforge.quant.search.recipes import Calibrator, Quantized
from htpforge.quant.search.validation import ValidationScore, Validator

PROBED_SAMPLES = 8
TRIES = 6
RUNGS = 4
LEAST_MICROSECONDS = 50  # Below it, estimates differ mostly by their quirks.


def widen_to_target(
    calibrator: Calibrator, scheme: Scheme, target_db: float, max_weight_bits: int
) -> Quantized:
    """`scheme` is w8a8, but for the layers that the user has set. Those stay as they are."""
    search = _Search(calibrator, scheme, Validator(calibrator))
    goal = _share(target_db)
    emulated: dict[int, float] = {}

    def confirm(candidate: Quantized) -> float:
        if id(candidate) not in emulated:
            emulated[id(candidate)] = search.validator.emulate(candidate, search.scores[id(candidate)])
        return emulated[id(candidate)]

    for candidate, noise in search.candidates(goal, max_weight_bits):
        if noise <= goal and confirm(candidate) >= target_db:
            return candidate
    # No mix has the margin. Widening that gained little in simulation is not worth its bytes.
    tried = list(search.built.values())
    least = min(noise for _, noise in tried)
    for other, noise in sorted(tried, key=lambda pair: _width(pair[0])):
        if (noise <= 2 * least or other is candidate) and confirm(other) >= target_db:
            print("No mix has a margin to spare. This one meets the target.")
            return other
    missed = f"{confirm(candidate):.1f} dB"
    raise _out_of_reach("target_sqnr_db", f"{target_db:g} dB", missed, calibrator, max_weight_bits)


def widen_for_task(
    calibrator: Calibrator,
    scheme: Scheme,
    evaluation: Evaluation,
    max_drop: float,
    target_db: float | None,
    max_weight_bits: int,
) -> Quantized:
    """A metric moves in jumps, so layers are widened by their noise, and each step is scored on the task.

    Half of `max_drop` is kept as a margin for other samples. The widest mix needs none.
    """
    search = _Search(calibrator, scheme, Validator(calibrator, evaluation))
    goal = math.inf if target_db is None else _share(target_db)
    option, aim, missed = "max_drop", "", ""
    for candidate, noise, is_last in search.ladder(max_weight_bits):
        score = search.scores[id(candidate)]
        if not is_last and (noise > goal or evaluation.drop(score.cases) > max_drop / 2):
            continue
        drop = search.validator.emulated_drop(candidate, score)
        option, aim, missed = "max_drop", f"max_drop: {max_drop:g}", f"a drop of {drop:.4g}"
        if drop <= max_drop:
            if target_db is None or (reached := search.validator.emulate(candidate, score)) >= target_db:
                return candidate
            option, aim, missed = "target_sqnr_db", f"{target_db:g} dB", f"{reached:.1f} dB"
    raise _out_of_reach(option, aim, missed, calibrator, max_weight_bits)


def _out_of_reach(
    option: str, aim: str, missed: str, calibrator: Calibrator, weight_bits: int
) -> OptionError:
    fixes = [f"{'raise' if option == 'max_drop' else 'lower'} `{option}`"]
    fixes += ["set `max_weight_bits: 16`"] if weight_bits == 8 else ["try `precision: fp16`"]
    fixes += ["use `recipe: accurate`"] if calibrator.recipe == "fast" else []
    return OptionError(
        option,
        f"{aim} is out of reach: with every layer at w{weight_bits}a16, the emulator gives {missed} on the "
        "calibration samples.",
        f"You can {', or '.join(fixes)}.",
    )


def _width(candidate: Quantized) -> int:
    return sum(map(sum, candidate.prepared.scheme.layers.values()))


def _share(sqnr_db: float) -> float:
    return 10 ** (-min(max(sqnr_db, -100), 300) / 10)


class _Search:
    """Noise is a share of the signal's energy. That of separate roundings roughly adds up."""

    def __init__(self, calibrator: Calibrator, scheme: Scheme, validator: Validator) -> None:
        self.calibrator, self.net, self.scheme, self.validator = calibrator, calibrator.net, scheme, validator
        self.scores: dict[int, ValidationScore] = {}
        self.built: dict[frozenset[object], tuple[Quantized, float]] = {}

    def ladder(self, max_weight_bits: int) -> Iterator[tuple[Quantized, float, bool]]:
        """Ever wider candidates, their noise, and whether each is the last. A rung has about 5 dB less."""
        everything = self.net.activations
        narrow, narrow_noise = self.build((), ())
        yield narrow, narrow_noise, False
        wide, floor = self.build(everything, ())
        of_tensors = self.estimate(narrow, self.activation_probes(narrow), narrow_noise - floor)
        times = {name: added_time(narrow.prepared.net, name) for name in of_tensors}
        allowances = (sum(of_tensors.values()) / 3**rung for rung in range(1, RUNGS + 1))
        mixes = (self.build(_beyond(of_tensors, each, times), ()) for each in allowances if each > floor / 4)
        yield from ((*mix, False) for mix in self.while_faster(mixes, wide))
        yield wide, floor, max_weight_bits == 8
        if max_weight_bits == 16:
            of_weights = self.estimate(wide, self.weight_probes(wide), floor)
            sizes = {name: added_bytes(self.net, name) for name in of_weights}
            for rung in range(1, RUNGS + 1):
                yield *self.build(everything, _beyond(of_weights, floor / 3**rung, sizes)), False
            yield *self.build(everything, self.net.constants), True

    def candidates(self, goal: float, max_weight_bits: int) -> Iterator[tuple[Quantized, float]]:
        """Ever wider candidates with their simulated noise. The last is the widest that is allowed."""
        everything = self.net.activations
        narrow, narrow_noise = self.build((), ())
        yield narrow, narrow_noise
        wide, floor = self.build(everything, ())
        if floor < goal:
            of_tensors = self.estimate(narrow, self.activation_probes(narrow), narrow_noise - floor)
            times = {name: added_time(narrow.prepared.net, name) for name in of_tensors}
            mixes = self.tries(of_tensors, times, goal, floor, lambda tensors: self.build(tensors, ()))
            yield from self.while_faster(mixes, wide)
        yield wide, floor
        if max_weight_bits == 16:
            of_weights = self.estimate(wide, self.weight_probes(wide), floor)
            sizes = {name: added_bytes(self.net, name) for name in of_weights}
            yield from self.tries(of_weights, sizes, goal, 0, lambda weights: self.build(everything, weights))
            yield self.build(everything, self.net.constants)

    def while_faster(
        self, mixes: Iterator[tuple[Quantized, float]], wide: Quantized
    ) -> Iterator[tuple[Quantized, float]]:
        """Each change of width takes time, so a mix can be slower than 16 bits throughout."""
        limit = self.validator.microseconds(wide)
        for mix in mixes:
            if limit >= LEAST_MICROSECONDS and (time := self.validator.microseconds(mix[0])) > limit:
                print(f"That mix takes {time} us by the estimate, and 16 bits throughout only {limit}.")
                return
            yield mix

    def tries(
        self,
        estimates: Mapping[str, float],
        costs: Mapping[str, float],
        goal: float,
        floor: float,
        build: Callable[[Collection[str]], tuple[Quantized, float]],
    ) -> Iterator[tuple[Quantized, float]]:
        """Allow what stays narrow less and less noise, the faster the further the last try missed.

        The first try allows too much, since a try costs little beside the bytes that it may save. But each
        is a real step, or one that is no better would pass by luck.
        """
        room = goal - floor
        allowance = min(2 * room, sum(estimates.values()) / 2)
        for _ in range(TRIES):
            candidate, noise = build(_beyond(estimates, allowance, costs))
            yield candidate, noise
            allowance *= min(max(math.sqrt(room / max(noise - floor, room)), 1 / 3), 0.6)

    def build(self, tensors: Collection[str], weights: Collection[str]) -> tuple[Quantized, float]:
        net = self.net
        heavy = {node.name for node in net.nodes if any(name in weights for name in node.inputs)}
        wide = heavy | {node.name for node in net.nodes if set(tensors) & {*node.inputs, *node.outputs}}
        for node in net.nodes:  # a lone narrow layer would only add conversions
            neighbours = [net.producer[name] for name in node.inputs if name in net.producer]
            neighbours += [reader for name in node.outputs if name for reader in net.readers[name]]
            if neighbours and all(neighbour.name in wide for neighbour in neighbours):
                wide.add(node.name)
        layers = {name: PRECISIONS["w16a16" if name in heavy else "w8a16"] for name in wide}
        key = frozenset(layers.items())
        if key not in self.built:
            scheme = replace(self.scheme, layers={**layers, **self.scheme.layers})
            scheme = self.calibrator.with_wide_joins(scheme)
            candidate = self.calibrator.quantize(scheme, may_open=False)
            print(
                f"Of {len(net.nodes)} layers, {len(wide)} with 16-bit activations and {len(heavy)} with "
                "16-bit weights."
            )
            score = self.scores[id(candidate)] = self.validator.simulate(candidate)
            self.built[key] = candidate, _share(score.assured_db)
        return self.built[key]

    def estimate(self, candidate: Quantized, probes: Mapping[str, Probe], total: float) -> dict[str, float]:
        """Each probe's noise, scaled so that together they explain the noise that was really seen."""
        samples = self.validator.telling(self.scores[id(candidate)], PROBED_SAMPLES)
        noise = noise_of(
            candidate.prepared.net, probes, samples, self.calibrator.progress, self.calibrator.parts
        )
        scale = max(total, 0) / (sum(noise.values()) or math.inf)
        return {name: value * scale for name, value in noise.items()}

    def activation_probes(self, narrow: Quantized) -> dict[str, Probe]:
        def rounding(name: str, grid: Encoding, run: Callable[[Feed], Feed]) -> Callable[[Feed], Feed]:
            return lambda live: (made := run(live)) | {name: grid.round(made[name])}

        net, grids = narrow.prepared.net, narrow.grids.tensors
        probes = {name: (-1, rounding(name, grids[name], dict)) for name in net.inputs if name in grids}
        for index, node in enumerate(net.nodes):
            for name in filter(grids.__contains__, node.outputs):
                run = CpuSession(net.part([node], filter(None, node.outputs)))
                probes[name] = index, rounding(name, grids[name], run)
        return probes

    def weight_probes(self, wide: Quantized) -> dict[str, Probe]:
        net = wide.net.copy()
        net.constants |= {name: net.constants[name] - part for name, part in wide.inherited.items()}
        probes: dict[str, Probe] = {}
        for index, node in enumerate(net.nodes):
            if ops.has_weights(net, node) and (grid := wide.grids.tensors.get(name := node.inputs[1])):
                if name not in wide.inherited:  # the fitted ones are rounded already
                    net.constants[name] = grid.round(net.constants[name])
                probes[name] = index, CpuSession(net.part([node], node.outputs))
        return probes


def _beyond(noise: Mapping[str, float], allowance: float, costs: Mapping[str, float]) -> set[str]:
    """What has to be widened, if the least harmful (for its cost) stays narrow within the allowance."""
    widened = set()
    for name in sorted(noise, key=lambda name: noise[name] / costs[name]):
        if noise[name] <= allowance:
            allowance -= noise[name]
        else:
            widened.add(name)
    return widened

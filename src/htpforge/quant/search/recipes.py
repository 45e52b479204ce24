"""The recipes: from a float net and a scheme to the constants and grids of a quantized one."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from htpforge.api import Progress
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.assign import Grids, assign
from htpforge.quant.core.ranges import Measured, measure
from htpforge.quant.core.run import CpuSession, decibels
from htpforge.quant.core.scheme import Scheme, with_activations
from htpforge.quant.improve.biases import with_biases, with_biases_of_htp, with_means_kept
from htpforge.quant.improve.channels import Channels, find_strands
from htpforge.quant.improve.clipping import aligned, clipped, histograms, with_headroom, with_room_for_shifts
from htpforge.quant.improve.correct import correct
from htpforge.quant.improve.equalize import Prepared, equalize
from htpforge.quant.improve.outliers import spiky_blocks, with_branches
from htpforge.quant.improve.overflow import overflows, with_overflow_channels
from htpforge.quant.improve.smoothing import dense_layers, evened, smoothed
from htpforge.quant.improve.trunk import attention, cut_outputs, find_trunk, narrowed, tapped, widened
from htpforge.quant.measure.output_error import OutputError, leads_by_one_sample, typical_share
from htpforge.quant.measure.parts import Parts, find_parts, joining_nodes
from htpforge.quant.measure.sensitivity import noise_of
from htpforge.quant.measure.simulate import simulated
from htpforge.samples.store import Split, evenly_spaced

FITTING_SAMPLES = 40, 128  # the upper limit falls from the second to the first as tensors grow
FITTING_ELEMENTS = 2**26  # of the largest tensor, in all those samples: they wait on disk
COUNTED_SAMPLES = 40
CHECKING_SAMPLES = 16
PROBED_SAMPLES = 8
HARMFUL_NOISE = 1e-4  # of the signal: about what all 8-bit weights together cost a model
LUCK_DB = 4  # how far apart two equal candidates score on one sample
OPENED_SHARE = 0.06  # of the model's ops: how many HardSwish may become two


@dataclass(frozen=True)
class Quantized:
    prepared: Prepared  # the float net that it stands for
    net: StaticModel
    grids: Grids
    inherited: Mapping[str, np.ndarray] = field(default_factory=dict)  # see `correct`

    @classmethod
    def plain(cls, prepared: Prepared) -> "Quantized":
        return cls(prepared, prepared.net, assign(prepared.net, prepared.scheme, prepared.measured))

    @classmethod
    def fast(cls, prepared: Prepared) -> "Quantized":
        plain = cls.plain(prepared)
        return replace(
            plain, net=with_means_kept(plain.net, prepared.scheme, plain.grids, prepared.measured.means)
        )

    def activations_only(self) -> "Quantized":
        tensors = {name: grid for name, grid in self.grids.tensors.items() if name not in self.net.constants}
        return replace(self, grids=replace(self.grids, tensors=tensors))


class Calibrator:
    """Measures a net once, and then quantizes it under any number of schemes.

    Weights are fitted on some of the calibration samples, and candidates are compared on others.
    """

    def __init__(
        self, net: StaticModel, scheme: Scheme, samples: Split, recipe: str, progress: Progress
    ) -> None:
        self.net, self.samples, self.recipe, self.progress = net, samples, recipe, progress
        largest = max(math.prod(net.shape(name)) for name in net.types) or 1
        self.fitting, self.spare = _divide(
            samples, int(np.clip(FITTING_ELEMENTS // largest, *FITTING_SAMPLES))
        )
        self._scheme = scheme
        self._strands = _every_strand(net, scheme) if recipe == "accurate" else {}
        self.measured = (
            self._measure(net, self._strands) if recipe == "accurate" else measure(net, samples, {}, progress)
        )
        self._branched: dict[tuple[str, ...], tuple[StaticModel, Measured]] = {}

    def _measure(self, net: StaticModel, strands: Mapping[str, Channels]) -> Measured:
        """With the range of each channel, wherever one may be rescaled."""
        axes = {layer.node.inputs[0]: layer.channel_axis for layer in dense_layers(net)}
        if find_trunk(net):
            axes |= {layer.node.outputs[0]: layer.channel_axis for layer in dense_layers(net)}
        return measure(
            net, self.samples, axes | {name: each.axis for name, each in strands.items()}, self.progress
        )

    @cached_property
    def parts(self) -> Parts:
        return find_parts(self.net, self.samples)

    @cached_property
    def _joins(self) -> list[Node]:
        return joining_nodes(self.net, self.samples, self.parts)

    def with_wide_joins(self, scheme: Scheme) -> Scheme:
        """8 bits would leave nothing of an output's smaller parts. Layers that are set stay as they are."""
        if scheme.default.activations != 8:
            return scheme
        wide = {node.name: with_activations(scheme.default, 16) for node in self._joins}
        return replace(scheme, layers={**wide, **scheme.layers})

    def quantize(self, scheme: Scheme, *, may_open: bool = True) -> Quantized:
        plain = Prepared(self.net, scheme, self.measured)
        if self.recipe == "fast":
            return Quantized.fast(with_room_for_shifts(plain))
        plain = replace(plain, scheme=replace(scheme, wide_gains=scheme.soc.wide_weights))
        is_narrow = any(scheme.of(node).activations == 8 for node in self.net.nodes)
        prepared = replace(plain, net=with_biases(self.net))
        prepared = self._for_8_bits(prepared, may_open) if is_narrow else self._for_16_bits(prepared)
        prepared = aligned(with_room_for_shifts(prepared))
        start = Quantized.plain(prepared)
        fitted = correct(start.net, prepared.scheme, start.grids, self.fitting, self.progress)
        # Min-max gets the headroom and the biases of HTP too: the simulation would show only what they cost.
        simple = Quantized.fast(with_room_for_shifts(with_headroom(plain)))
        simple = replace(simple, net=with_biases_of_htp(simple.net, plain.scheme, simple.grids))
        candidates = {"min-max": simple, "fitted": Quantized(prepared, *fitted)}
        return candidates[self._best(candidates, self.spare.spread(CHECKING_SAMPLES), is_wary=True)]

    def _for_16_bits(self, plain: Prepared) -> Prepared:
        found = {each.result: each for each in overflows(plain.net, plain.scheme, self.measured)}
        gelus = [plain.net.producer[name] for name in found]
        noise = self._noise_of_roundings(with_headroom(plain), gelus, self.samples.spread(PROBED_SAMPLES))
        if harmful := [found[node.outputs[0]] for node in gelus if noise[node.name] > HARMFUL_NOISE]:
            net, scheme = with_overflow_channels(plain.net, plain.scheme, harmful)
            plain = Prepared(net, scheme, self._measure(net, _every_strand(net, scheme)))
        return with_headroom(smoothed(equalize(plain), plain.measured))

    def _for_8_bits(self, plain: Prepared, may_open: bool) -> Prepared:
        """Equalise the channels and fit the ranges, as far as that helps."""
        samples = self.samples.spread(min(CHECKING_SAMPLES, max(len(self.samples) // 2, 4)))
        opened = self._worth_opening(plain) if may_open else ()
        equalized = smoothed(equalize(plain, opened), self.measured)
        if (trunk := find_trunk(plain.net)) and not plain.scheme.grids:
            label = "8 bits throughout"
            for wider, more in (
                ("16-bit residual stream", set()),
                ("16-bit attention", attention(plain.net)),
            ):
                if not more and "attention" in wider:
                    continue
                choices = {wider: self._with_wide_trunk(plain, trunk, more, opened), label: equalized}
                if (
                    self._best(self._without_weights(choices), samples) == wider
                ):  # It has to be worth its time.
                    label, equalized = wider, choices[wider]
        counted = histograms(
            equalized, Quantized.plain(equalized).grids, self.samples.spread(COUNTED_SAMPLES)
        )
        choices = {
            "min-max ranges": plain,
            "equalised": equalized,
            "equalised, least-squares ranges": clipped(equalized, counted),
        }
        candidates = self._without_weights(choices)
        return candidates[self._best(candidates, samples)].prepared

    @staticmethod
    def _without_weights(choices: Mapping[str, Prepared]) -> dict[str, Quantized]:
        return {
            name: Quantized.plain(with_headroom(each)).activations_only() for name, each in choices.items()
        }

    def _with_wide_trunk(
        self, plain: Prepared, trunk: set[Node], more: set[Node], opened: Collection[str]
    ) -> Prepared:
        blocks = list(spiky_blocks(plain.net, plain.scheme, self.measured, trunk))
        if blocks and (key := tuple(block.function.name for block in blocks)) not in self._branched:
            net = with_biases(with_branches(plain.net, self.measured, blocks))
            self._branched[key] = net, self._measure(net, _every_strand(net, self._scheme))
        net, measured = self._branched[key] if blocks else (plain.net, self.measured)
        scheme = widened(net, plain.scheme, find_trunk(net) | cut_outputs(net) | more)
        wide = tapped(evened(smoothed(equalize(Prepared(net, scheme, measured), opened), measured), measured))
        return replace(wide, scheme=narrowed(wide.net, wide.scheme, plain.scheme.layers))

    def _worth_opening(self, plain: Prepared) -> list[str]:
        """The few 8-bit HardSwish nodes that cause most of the error of them all."""
        net = plain.net
        nodes = [
            node
            for node in net.nodes
            if node.op == "HardSwish"
            and plain.scheme.of(node).activations == 8
            and node.outputs[0] in self._strands
        ]
        noise = self._noise_of_roundings(
            plain, nodes, self.fitting.spread(min(4, len(self.fitting) // 6 + 1))
        )
        ranked = sorted(noise, key=lambda name: -noise[name])[: math.ceil(OPENED_SHARE * len(net.nodes))]
        return [name for name in ranked if noise[name] > 1e-3 * sum(noise.values())]

    def _noise_of_roundings(
        self, plain: Prepared, nodes: Collection[Node], samples: Split
    ) -> dict[str, float]:
        """By node name: what rounding its input and its result alone costs the outputs."""
        if not nodes:
            return {}
        net, grids = plain.net, Quantized.plain(plain).grids
        probes = {
            node.name: (net.nodes.index(node), CpuSession(simulated(net.part([node], node.outputs), grids)))
            for node in nodes
        }
        return noise_of(net, probes, samples, self.progress)

    def _best(self, candidates: Mapping[str, Quantized], samples: Split, *, is_wary: bool = False) -> str:
        """The last candidate is the best as a rule, so another has to beat it by more than luck would.

        With `is_wary`, its lead must not rest on one sample either.
        """
        error = OutputError(self.net, self.parts)
        exact = CpuSession(error.view(self.net))
        runs = [CpuSession(simulated(error.view(each.net), each.grids)) for each in candidates.values()]
        energies = []
        for number, feed in enumerate(samples, 1):
            expected = exact(feed)
            energies.append([error.energies(expected, run(feed)) for run in runs])
            self.progress("comparing candidates", number, len(samples))
        found = dict(zip(candidates, np.swapaxes(energies, 0, 1), strict=True))
        scores = {name: decibels(1, typical_share(each)) for name, each in found.items()}
        usual, lead = list(scores)[-1], LUCK_DB / math.sqrt(len(samples))
        best = max(scores, key=lambda name: scores[name] + lead * (name == usual))
        listed = "; ".join(f"{name}: {score:.1f} dB" for name, score in scores.items())
        if is_wary and best != usual and leads_by_one_sample(found[best], found[usual]):
            best, listed = usual, f"{listed}, but one sample makes that lead"
        count = f"{len(samples)} calibration sample{'s' * (len(samples) > 1)}"
        print(f"Simulated on {count}. {listed}. Taking: {best}.")
        return best


def _every_strand(net: StaticModel, scheme: Scheme) -> dict[str, Channels]:
    return find_strands(net, scheme, [node.name for node in net.nodes])


def _divide(samples: Split, limit: int) -> tuple[Split, Split]:
    """The samples to fit weights on, and the rest. A handful are too few to divide, and serve as both."""
    if len(samples) < 5:
        return samples, samples
    count = max(len(samples) // 5, len(samples) - limit)
    spare = {len(samples) - 1 - index for index in evenly_spaced(len(samples), count)}
    return samples.pick(sorted(set(range(len(samples))) - spare)), samples.pick(sorted(spare))

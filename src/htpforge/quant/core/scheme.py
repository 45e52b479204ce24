"""What the user asked for, layer by layer."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from htpforge.errors import UserError, did_you_mean
from htpforge.model.encoding import Encoding, Range
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.socs import Soc, find_soc


class Precision(NamedTuple):
    """Bits of the integers; 0 stands for fp16."""

    weights: int
    activations: int


DEFAULT_SOC = find_soc("SM8650")
FP16 = Precision(0, 0)
PRECISIONS = {"w8a8": Precision(8, 8), "w8a16": Precision(8, 16), "w16a16": Precision(16, 16), "fp16": FP16}
PRECISIONS |= {"w4a8": Precision(4, 8), "w4a16": Precision(4, 16)}


@dataclass(frozen=True)
class Scheme:
    default: Precision
    per_channel: bool = True
    layers: Mapping[str, Precision] = field(default_factory=dict)  # by node name
    ranges: Mapping[str, Range] = field(default_factory=dict)  # by tensor name, in place of measured ones
    grids: Mapping[str, Encoding] = field(default_factory=dict)  # by tensor name, from an encodings file
    soc: Soc = DEFAULT_SOC  # whose arithmetic the weights are fitted to
    narrow: Collection[str] = ()  # activations that have 8 bits, however wide their layers are
    four_bits: Collection[str] = ()  # the layers, of those with 8-bit weights, that have 4 instead
    block_size: int = 0  # of those weights; 0 for a scale for each channel
    wide_gains: bool = False  # whether a 16-bit LayerNorm's gain has 16 bits too

    def of(self, node: Node) -> Precision:
        return self.layers.get(node.name, self.default)

    def is_pinned(self, name: str) -> bool:
        return name in self.ranges or name in self.grids


def with_activations(precision: Precision, bits: int) -> Precision:
    """The nearest precision that HTP has: it takes 16-bit weights only with 16-bit activations."""
    return Precision(min(precision.weights or 8, bits), bits)


def with_overrides(
    net: StaticModel, scheme: Scheme, overrides: Mapping[str, Mapping[str, Any]], *, must_match: bool = True
) -> Scheme:
    layers, ranges, grids = dict(scheme.layers), dict(scheme.ranges), dict(scheme.grids)
    for pattern, settings in overrides.items():
        nodes, tensors = _matches(net, str(pattern), must_match)
        activations = [name for name in tensors if net.is_activation(name)]
        if "precision" in settings:
            precision = PRECISIONS[settings["precision"]]
            for reader in (node for name in activations for node in net.readers[name]):
                before = layers.get(reader.name, scheme.default)
                layers[reader.name] = with_activations(before, precision.activations)
            owners = [net.producer[name] for name in activations if name in net.producer]
            owners += [node for name in tensors if name in net.constants for node in net.readers[name]]
            for node in (*nodes, *owners):
                layers[node.name] = precision
                for name in filter(net.is_float_constant, node.inputs):
                    grids.pop(name, None)
        if "range" in settings:
            low, high = settings["range"]
            activations += [name for node in nodes for name in node.outputs if net.is_activation(name)]
            if not -1e30 < low < high < 1e30:
                raise UserError(
                    f"overrides: the range of '{pattern}' is [{low}, {high}].",
                    "Write [min, max], both finite, with min below max.",
                )
            if must_match and not activations:
                raise UserError(
                    f"overrides: '{pattern}' has a range, but is no float activation.",
                    "Give the range to a layer or to its output. A constant's range is that of its values.",
                )
            for name in activations:
                ranges[name] = (float(low), float(high))
                grids.pop(name, None)
    return replace(scheme, layers=layers, ranges=ranges, grids=grids)


def _matches(net: StaticModel, pattern: str, must_match: bool) -> tuple[list[Node], list[str]]:
    """The layers and float tensors that a name stands for. Brackets are plain text: names often hold them."""
    tensors = [*net.activations, *filter(net.is_float_constant, net.constants)]
    known = [*(node.name for node in net.nodes), *tensors]
    expression = re.escape(pattern)
    if pattern not in known:
        expression = expression.replace(r"\*", ".*").replace(r"\?", ".")
    fits = re.compile(expression, re.DOTALL).fullmatch
    found = [n for n in net.nodes if fits(n.name)], [t for t in tensors if fits(net.copies.get(t, t))]
    if must_match and not any(found):
        advice = "Use the names in the model that `simplify` wrote: it folds some layers into others."
        raise UserError(
            f"overrides: '{pattern}' matches no layer and no float tensor.",
            f"{did_you_mean(pattern, known)} {advice}".strip(),
        )
    return found

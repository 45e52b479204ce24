"""`max_size_mb`: 4 bits for the weights that miss them least, until the binary is small enough."""

from collections.abc import Callable
from dataclasses import replace

from htpforge.api import OptionError
from htpforge.qnn.compile.compiler import compile_graphs
from htpforge.quant.core import ops
from htpforge.quant.core.four_bits import four_bit_grid, takes_four_bits
from htpforge.quant.core.run import CpuSession
from htpforge.quant.core.scheme import Scheme
from htpforge.quant.measure.sensitivity import noise_of
from htpforge.quant.search.recipes import Calibrator, Quantized
from htpforge.quant.search.validation import lowered

PROBED_SAMPLES = 4


def within(
    megabytes: float, calibrator: Calibrator, scheme: Scheme, widen: Callable[[Scheme], Quantized]
) -> Quantized:
    """`widen` finds the activations' widths that reach the aim with given weights.

    Sizes are the compiler's.
    """
    result, waiting = widen(scheme), None
    while (size := len(compile_graphs([lowered(result)], soc=scheme.soc.name))) > megabytes * 1e6:
        waiting = _least_harmful_first(calibrator, scheme) if waiting is None else waiting
        if not waiting:
            raise OptionError(
                "max_size_mb",
                f"{megabytes:g} MB is out of reach: with 4-bit weights wherever they fit, "
                f"it is {size / 1e6:.3g} MB.",
                "Raise `max_size_mb`, or use a smaller model.",
            )
        excess, chosen = size - megabytes * 1e6, set(scheme.four_bits)
        while waiting and excess > 0:
            name, saved = waiting.pop(0)
            excess -= saved
            chosen.add(name)
        print(f"That takes {size / 1e6:.3g} MB. Trying {len(chosen)} layers with 4-bit weights.")
        scheme = replace(scheme, four_bits=frozenset(chosen))
        try:
            result = widen(scheme)
        except OptionError as error:
            message = (
                f"{error.message} {len(chosen)} layers have 4-bit weights, to fit max_size_mb: {megabytes:g}."
            )
            raise OptionError(error.option, message, f"Raise `max_size_mb`. {error.fix}") from None
    print(f"The binary for {scheme.soc.name} takes {size / 1e6:.3g} MB.")
    return result


def _least_harmful_first(calibrator: Calibrator, scheme: Scheme) -> list[tuple[str, float]]:
    """The layers that are free to narrow, each with the bytes that it saves."""
    net, narrow, probes, saved = calibrator.net, calibrator.net.copy(), {}, {}
    for index, node in enumerate(net.nodes):
        is_free = node.name not in scheme.layers and node.input(1) not in scheme.grids
        if is_free and takes_four_bits(net, node, scheme.block_size):
            weights = net.constants[node.inputs[1]]
            grid = four_bit_grid(weights, ops.weight_axis(net, node) or 0, scheme.block_size, 0)
            narrow.constants[node.inputs[1]] = grid.round(weights)
            probes[node.name] = index, CpuSession(narrow.part([node], node.outputs))
            saved[node.name] = weights.size * (0.5 - 1 / (scheme.block_size or weights.size))
    noise = noise_of(
        net, probes, calibrator.samples.spread(PROBED_SAMPLES), calibrator.progress, calibrator.parts
    )
    return sorted(saved.items(), key=lambda item: noise[item[0]] / item[1])

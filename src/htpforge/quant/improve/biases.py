"""Moving biases, which costs nothing on the device and removes errors that would add up."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from htpforge.model.static import StaticModel
from htpforge.quant.core.assign import Grids
from htpforge.quant.core.grid import snap
from htpforge.quant.core.linear import Linear
from htpforge.quant.core.scheme import Scheme


def is_free(scheme: Scheme, layer: Linear) -> bool:
    """Whether the layer is quantized, and its constants are ours to choose."""
    return scheme.of(layer.node).weights > 0 and layer.node.inputs[1] not in scheme.grids


def with_biases(net: StaticModel) -> StaticModel:
    """The same net, with a bias of zeros on each layer that could have one and has none."""
    out = net.copy()
    for index, node in enumerate(net.nodes):
        if (layer := Linear.of(net, node)) and node.op != "MatMul" and not node.input(2):
            bias = out.add_constant(f"{node.inputs[1]}_bias", np.zeros(layer.channels, np.float32))
            out.nodes[index] = replace(node, inputs=[*node.inputs[:2], bias])
    return out


def with_means_kept(
    net: StaticModel, scheme: Scheme, grids: Grids, means: Mapping[str, np.ndarray]
) -> StaticModel:
    """Move each bias by the mean error of its rounded weights. This needs only the means of the inputs."""
    out = net.copy()
    for node in net.nodes:
        layer, bias = Linear.of(net, node), node.input(2)
        if layer and bias and scheme.per_channel and node.name in means and is_free(scheme, layer):
            weights, source = net.constants[node.inputs[1]], means[node.name]
            grid = grids.tensors[node.inputs[1]]
            errors = grid.round(weights)
            shift = (
                layer.matrices(np.subtract(weights, errors, out=errors)) @ layer.mean_column(source)
            ).ravel()
            # In coarse units, so that the last bits of the means, which vary by CPU, do not show.
            unit = (
                grid.in_bytes.scale.astype(np.float64)
                * max(snap(0, float(np.abs(source).max()))[1], 1e-20)
                / 16
            )
            out.constants[bias] = (net.constants[bias] + np.rint(shift / unit) * unit).astype(np.float32)
    return out


def as_htp_adds_it(net: StaticModel, grids: Grids, layer: Linear) -> np.ndarray:
    """The nearest bias that HTP can give a 16-bit layer, so that the layers after it make up for the rest.

    HTP drops the low bits, as many as a weight has, of the sum of products, of the bias and of the zero
    point's share, each by itself. The first of those costs half a unit on average.
    """
    _, weights, bias = layer.node.inputs
    source = grids.read(layer.node, layer.node.inputs[0])
    if source is None or source.bits == 8 or grids.tensors[bias].scale.size != layer.channels:
        return net.constants[bias]
    grid, values = grids.tensors[weights], net.constants[weights]
    unit, scales = 2**grid.in_bytes.bits, grids.tensors[bias].scale.astype(np.float64)
    integers = grid.in_bytes.quantize(grid.round(values) if grid.bits == 4 else values)
    sums = layer.matrices(integers).sum(2, np.int64).ravel()
    start = (unit // 2 + source.zero * sums) % unit
    return ((np.rint((net.constants[bias] / scales - start) / unit) * unit + start) * scales).astype(
        np.float32
    )


def with_biases_of_htp(net: StaticModel, scheme: Scheme, grids: Grids) -> StaticModel:
    out = net.copy()
    for node in net.nodes:
        if (
            (layer := Linear.of(net, node))
            and node.input(2)
            and scheme.per_channel
            and is_free(scheme, layer)
        ):
            out.constants[node.inputs[2]] = as_htp_adds_it(net, grids, layer)
    return out

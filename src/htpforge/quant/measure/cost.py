"""About how much time 16 bits add to a layer: enough to rank layers, without a compile for each."""

import math

from htpforge.model.ops import facts
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core.linear import Linear

CHANNEL_BLOCK = 32
_PRODUCTS_PER_VALUE = (
    150  # By the compiler's estimates, so many take as long as an element-wise op on one value.
)


def added_time(net: StaticModel, name: str) -> float:
    """For a tensor, whose maker and readers all widen. The unit is the time for one value."""
    nodes = [*filter(None, [net.producer.get(name)]), *net.readers[name]]
    return 1 + sum(_work(net, node) for node in nodes)


def _work(net: StaticModel, node: Node) -> float:
    values = sum(
        math.prod(net.shape(name)) for name in (*node.inputs, *node.outputs) if net.is_activation(name)
    )
    if not (layer := Linear.of(net, node)):
        return 0 if facts(node.op).moves and node.op != "Transpose" else values / 2
    depth = net.constants[node.inputs[1]].size / layer.channels * (CHANNEL_BLOCK if layer.groups > 1 else 1)
    return values / 2 + math.prod(layer.output_shape) * depth / _PRODUCTS_PER_VALUE


def added_bytes(net: StaticModel, weights: str) -> int:
    """What 16 bits add to the binary. A grouped convolution's are stored with zeros for a whole block."""
    values, node = net.constants[weights], net.readers[weights][0]
    inputs = values.shape[1] if node.op == "Conv" and node.attributes.get("group", 1) > 1 else CHANNEL_BLOCK
    return values.size * (2 * max(CHANNEL_BLOCK // inputs, 1) - 1)

"""An Expand in front of an op that broadcasts anyway only makes a large copy."""

import numpy as np
import onnx_ir as ir

from htpforge.graph.editor import Editor, Rule
from htpforge.graph.values import first, made_by, operands, shape


def skip_expand(g: Editor, node: ir.Node) -> bool:
    for index, value in enumerate(operands(node)):
        expand = made_by(value, "Expand")
        if expand is None:
            continue
        shapes = [shape(first(expand) if at == index else x) for at, x in enumerate(operands(node))]
        if np.broadcast_shapes(*shapes) == shape(node.outputs[0]):
            g.set_input(node, index, first(expand))
            return True
    return False


RULES: dict[str, Rule] = dict.fromkeys(["Add", "Div", "Max", "Min", "Mul", "Sub", "Where"], skip_expand)

"""Nodes that compute the same thing are merged.

onnx-ir's own pass tells constants apart by identity, while exporters write a new one for each use.
"""

from collections.abc import Hashable

import onnx_ir as ir

from htpforge.graph.editor import Editor, is_exit

_LARGEST_COMPARED = 64


def merge(g: Editor) -> bool:
    """Says whether anything changed."""
    seen: dict[Hashable, ir.Node] = {}
    changed = False
    for node in list(g.graph):
        # Twins read the same tensor, so most nodes need no closer look.
        shared = any(v is not None and v.const_value is None and len(v.uses()) > 1 for v in node.inputs)
        if not shared or is_exit(node):
            continue
        twin = seen.setdefault(_key(node), node)
        if twin is not node:
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                old.replace_all_uses_with(new)
            g.prune(node)
            changed = True
    return changed


def _key(node: ir.Node) -> Hashable:
    options = sorted((name, _setting(found)) for name, found in node.attributes.items())
    wanted = tuple(bool(value.name) for value in node.outputs)
    return node.op_type, wanted, tuple(map(_operand, node.inputs)), tuple(options)


def _setting(attribute: ir.Attr) -> Hashable:
    return id(attribute) if attribute.type == ir.AttributeType.TENSOR else repr(attribute.value)


def _operand(value: ir.Value | None) -> Hashable:
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.size > _LARGEST_COMPARED:
        return id(value)
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()

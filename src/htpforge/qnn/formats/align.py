"""Give a float model its QNN graph's input and output types and layouts, with Cast and Transpose nodes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from htpforge.errors import UserError
from htpforge.qnn.graph import Graph, Tensor

_SAME_MODEL = "Give the model that this QNN graph was converted from."


@dataclass(frozen=True)
class _Change:
    """What lies between one of the model's inputs or outputs and the QNN tensor for it."""

    source_type: int
    qnn_type: int
    qnn_shape: tuple[int, ...]
    to_source: tuple[int, ...]  # transposes the QNN tensor into the source's layout


def align(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    """Change the model in place, and return it. Inputs and outputs keep their names and order.

    A Cast changes the type only: it does not apply a quantized tensor's scale and offset.
    """
    body = model.graph
    constants = {tensor.name for tensor in body.initializer}
    inputs = _match([info for info in body.input if info.name not in constants], graph.inputs, "input")
    outputs = _match(body.output, graph.outputs, "output")
    taken = {name for part in _graphs(body) for name in _names(part)}

    def fresh(wish: str) -> str:
        name = next(n for n in (f"{wish}{'_' * count}" for count in range(len(taken) + 1)) if n not in taken)
        taken.add(name)
        return name

    inner: dict[str, str] = {}
    before: list[onnx.NodeProto] = []
    after: list[onnx.NodeProto] = []
    for info, tensor in [*inputs, *outputs]:
        change, is_input = _change(info, tensor), any(info is other for other, _ in inputs)
        steps = _steps(change, is_input)
        if steps and (is_input or info.name not in inner):
            inner[info.name] = fresh(f"{info.name}_source")
            between = [fresh(f"{info.name}_cast") for _ in steps[1:]]
            chain = [info.name, *between, inner[info.name]][:: 1 if is_input else -1]
            for (op, attributes), reads, writes in zip(steps, chain, chain[1:], strict=False):
                node = helper.make_node(op, [reads], [writes], fresh(f"{info.name}_{op}"), **attributes)
                (before if is_input else after).append(node)
        info.type.CopyFrom(helper.make_tensor_type_proto(change.qnn_type, change.qnn_shape))
    _rename(body, inner)
    for index, node in enumerate(before):
        body.node.insert(index, node)
    body.node.extend(after)
    return model


def _match(
    infos: Sequence[onnx.ValueInfoProto], tensors: Sequence[Tensor], kind: str
) -> list[tuple[onnx.ValueInfoProto, Tensor]]:
    """Qualcomm's converter makes C identifiers of the names, and may leave some of the model's out."""
    pairs = []
    for tensor in tensors:
        name = tensor.source.name if tensor.source else tensor.name
        found = [info for info in infos if info.name == name]
        found = found or [
            info for info in infos if re.sub(r"^(?=\d)|\W", "_", info.name, flags=re.ASCII) == name
        ]
        if len({info.name for info in found}) != 1:
            known = ", ".join(repr(info.name) for info in infos) or "none"
            problem = "matches several" if found else "is not one"
            raise UserError(
                f"The QNN graph's {kind} {name!r} {problem} of the model's: {known}.", _SAME_MODEL
            )
        pairs += [(info, tensor) for info in found]
    return pairs


def _change(info: onnx.ValueInfoProto, tensor: Tensor) -> _Change:
    declared = info.type.tensor_type
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]
    is_scalar = declared.HasField("shape") and not dims and tensor.shape == (1,)
    shape = () if is_scalar else tensor.shape
    rank = len(shape)
    same = tuple(range(rank))
    if tensor.source:
        choices = [tensor.source.permutation[:rank]]
    else:  # No layout is recorded, so the sizes have to tell.
        choices = [same, (0, rank - 1, *range(1, rank - 1))] if rank > 2 else [same]

    def fits(order: tuple[int, ...]) -> bool:
        if sorted(order) != list(same):
            return False
        if not declared.HasField("shape"):
            return True
        return len(dims) == rank and all(
            dim in (None, shape[axis]) for dim, axis in zip(dims, order, strict=True)
        )

    fitting = list(filter(fits, choices))
    if not fitting:
        shown = [dim or "?" for dim in dims]
        raise UserError(
            f"{info.name!r} is {shown} in the model, which does not fit {list(shape)} in the QNN graph.",
            _SAME_MODEL,
        )
    if len(fitting) > 1 and shape[-1] > 1 and max(shape[1:-1]) > 1:
        raise UserError(
            f"The QNN graph records no layout for {info.name!r}, and {list(shape)} fits it both "
            "channel-first and channel-last.",
            'Add "permute_order_to_src" to that tensor: [0, 3, 1, 2] for NHWC from NCHW, or [0, 1, 2, 3].',
        )
    qnn_type = helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy)
    return _Change(declared.elem_type, qnn_type, shape, fitting[0])


def _steps(change: _Change, is_input: bool) -> list[tuple[str, dict]]:
    """The nodes in the order they run. The Transpose sees the model's own type, which every runtime has."""
    steps: list[tuple[str, dict]] = []
    if change.source_type != change.qnn_type:
        steps.append(("Cast", {"to": change.source_type if is_input else change.qnn_type}))
    order = change.to_source
    if list(order) != sorted(order):
        steps.append(
            ("Transpose", {"perm": order if is_input else [order.index(axis) for axis in sorted(order)]})
        )
    return steps if is_input else steps[::-1]


def _rename(body: onnx.GraphProto, names: dict[str, str]) -> None:
    """Everywhere but in the model's own lists of inputs and outputs."""
    for part in _graphs(body):
        for node in part.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for item in (*part.value_info, *part.initializer, *(() if part is body else part.output)):
            item.name = names.get(item.name, item.name)


def _graphs(body: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield body
    for node in body.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _names(body: onnx.GraphProto) -> Iterator[str]:
    yield from (item.name for item in (*body.input, *body.initializer, *body.node))
    yield from (name for node in body.node for name in node.output)

"""Changing a graph while keeping it sorted, named, typed and free of dead nodes.

A tensor's name stands for its values: a rewrite that changes them gives the tensor a new name. So an encoding
that names a tensor never lands on other numbers, and the result can be compared with its source by name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from htpforge.graph import evaluate
from htpforge.graph.values import bodies, first, operands, shape, used_once
from htpforge.model.arrays import is_worth_mapping, mapped
from htpforge.model.weights import external, to_tensor

Operand = ir.Value | np.ndarray | np.generic | float | list[int] | None
"""A float stands for a float32 scalar, and a list for an int64 vector."""
# A rule looks at one node. It returns a tensor to use in place of the node's output, True if it changed the
# graph in some other way, or None.
Rule = Callable[["Editor", ir.Node], ir.Value | bool | None]


class Editor:
    """New nodes go in front of the node that is being looked at, and are named after it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.flags: set[str] = set()  # inputs that a rewrite took to hold only 0 and 1
        self.may_be_flags = {str(value.name) for value in graph.inputs}
        self.restores_weights = False  # whether quantized constants become floats
        self.large = any(isinstance(v.const_value, MappedTensor) for v in graph.initializers.values())
        self._from_source = set(ir.convenience.create_value_mapping(graph))
        self._taken = {node.name for node in graph.all_nodes()} | self._from_source
        self._anchor: ir.Node | None = None
        self._fresh: list[ir.Node] = []

    def look_at(self, node: ir.Node) -> None:
        self._anchor, self._fresh = node, []

    def unique(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def _named(self, suffix: str) -> str:
        assert self._anchor is not None
        return self.unique(f"{self._anchor.name}/{suffix}")

    def constant(
        self, data: np.ndarray | np.generic | float | list[int], name: str | None = None
    ) -> ir.Value:
        data = int64(data) if isinstance(data, list) else float32(data) if isinstance(data, float) else data
        value = ir.Value(name=self.unique(name) if name else self._named("const"))
        set_contents(value, np.asarray(data), self.large)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Operand], options: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        """Add a node, and work out the types and shapes of its outputs."""
        assert self._anchor is not None
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op_type, values, options, num_outputs=outputs, name=self._named(op_type))
        for value in node.outputs:
            value.name = self.unique(f"{node.name}_output")
        self._anchor.prepend(node)
        self._fresh.append(node)
        if all(value.type for value in operands(node)):
            evaluate.infer(node)
        return node

    def op(self, op_type: str, *inputs: Operand, **options: Any) -> ir.Value:
        """The output of a new node; a constant if its inputs are."""
        node = self.node(op_type, inputs, options)
        if is_foldable(node):
            result = evaluate.fold(node)[0]
            remove(node)
            return self.constant(result)
        return node.outputs[0]

    def reshape(self, x: ir.Value, dims: Iterable[int]) -> ir.Value:
        wanted = tuple(dims)
        if shape(x) == wanted:
            return x
        return self.op("Reshape", x, int64(wanted), **({"allowzero": 1} if 0 in wanted else {}))

    def transpose(self, x: ir.Value, perm: Iterable[int]) -> ir.Value:
        order = [int(axis) for axis in perm]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def cut(self, x: ir.Value, axis: int, start: int, end: int, step: int = 1) -> ir.Value:
        is_whole = (start, end, step) == (0, shape(x)[axis], 1)
        return x if is_whole else self.op("Slice", x, [start], [end], [axis], [step])

    def cast(self, x: ir.Value, to: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return x if x.dtype == to else self.op("Cast", x, to=int(to))

    def set_input(self, node: ir.Node, index: int, new: Operand) -> None:
        """Change one input. An array that replaces a constant is named after it."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        if not (new is None or isinstance(new, ir.Value)):
            stem = f"{node.name}/const" if old is None else f"{str(old.name).removesuffix('_folded')}_folded"
            if old is not None and old.name == stem and used_once(old) and stem not in self._from_source:
                self._taken.discard(stem)
            new = self.constant(new, stem)
        node.replace_input_with(index, new)
        if old is not None:
            self.prune(old.producer())

    def changed(self, value: ir.Value) -> None:
        """Say that the tensor now holds other values than its name stood for."""
        if value.name in self._from_source:
            value.name = self.unique(f"{value.name}_folded")

    def replace(self, old: ir.Value, new: ir.Value, *, take_name: bool = False) -> None:
        """Have every reader of `old` read `new`, which holds the same values.

        A tensor that was just made inherits the name, and so does one with `take_name`.
        """
        maker, old_maker = new.producer(), old.producer()
        old.replace_all_uses_with(new)
        if maker is not None and (take_name or maker in self._fresh):
            new.name, old.name = old.name, new.name
        self.prune(old_maker)
        if maker is not None and maker in self._fresh:
            self._fresh.remove(maker)
            if old_maker is not None and old_maker.graph is None:
                maker.name = old_maker.name

    def prune(self, node: ir.Node | None) -> None:
        """Remove the node if nothing reads it, and then whatever only it read."""
        waiting = [node]
        while waiting:
            node = waiting.pop()
            if node is None or node.graph is None:
                continue
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                waiting += [value.producer() for value in operands(node)]
                if node.op_type == "Reshape":
                    self._hand_name_back(node.outputs[0], first(node))
                remove(node)

    def _hand_name_back(self, gone: ir.Value, same: ir.Value) -> None:
        """A name that users know outlives its Reshape, on the tensor that has the same elements."""
        if gone.name in self._from_source and same.name not in self._from_source and same.producer():
            same.name, gone.name = gone.name, same.name

    def apply(self, rule: Rule, node: ir.Node) -> bool:
        """Try one rule on one node. What it built and did not use is taken away again."""
        self.look_at(node)
        result = rule(self, node)
        if isinstance(result, ir.Value):
            self.replace(node.outputs[0], result)
        for fresh in reversed(self._fresh):
            self.prune(fresh)
        return result is not None and result is not False

    def sweep(self, rules: Mapping[str, Rule]) -> bool:
        """Try each node, in order, on the rule for its op type. Says whether anything changed."""
        changed = False
        for node in [node for node in self.graph if node.op_type in rules]:
            if node.graph is not None and node.op_type in rules and not is_exit(node):
                changed |= self.apply(rules[node.op_type], node)
        return changed


def remove(node: ir.Node) -> None:
    """From its graph, which may be a branch or a loop's body. What its own bodies read is let go too."""
    assert node.graph is not None
    for inner in [inner for body in bodies(node) for inner in body.all_nodes()]:
        inner.resize_inputs(0)
    node.graph.remove(node, safe=True)


def is_exit(node: ir.Node) -> bool:
    """Each graph output sits behind an Identity of its own while the graph is edited."""
    return node.outputs[0].is_graph_output()


def is_foldable(node: ir.Node) -> bool:
    """Whether all inputs are constants. Quantized weights stay as they are."""
    known = all(value.const_value is not None for value in operands(node))
    return known and node.op_type != "DequantizeLinear"


class MappedTensor(ir.serde.TensorProtoTensor):
    """A weight of a large model, which stays on disk also when the graph becomes a protobuf."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        super().__init__(external(data, name))
        self._data = mapped(data)

    def numpy(self) -> np.ndarray:
        return self._data

    @property
    def raw(self) -> onnx.TensorProto:
        return to_tensor(self._data, self.name, large=True)


def set_contents(value: ir.Value, data: np.ndarray, large: bool) -> None:
    """`large` says that it belongs to a large model."""
    on_disk = large and is_worth_mapping(data.dtype, data.size)
    value.const_value = MappedTensor(data, str(value.name)) if on_disk else ir.Tensor(data, name=value.name)
    value.type = ir.TensorType(value.const_value.dtype)
    value.shape = ir.Shape(data.shape)


def int64(numbers: Iterable[int]) -> np.ndarray:
    return np.array(list(numbers), np.int64)


def float32(data: Any) -> np.ndarray:
    return np.asarray(data, np.float32)

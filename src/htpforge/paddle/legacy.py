"""Read the protobuf format of Paddle 1 and 2 (.pdmodel), giving each op as its PIR counterpart."""

from collections import Counter
from itertools import count
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from htpforge.paddle.legacy_ops import LEGACY_OPS
from htpforge.paddle.messages import ProgramMessage, tensor_type
from htpforge.paddle.program import Block, Malformed, Op, Operand, Program, TensorType

Slots = dict[str, list[str]]

_DENSE_TENSOR = 7
# The field that holds an attribute's value, by the attribute's kind.
_VALUE_FIELDS = (
    *("int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long", "blocks"),
    *("longs", "doubles", "variable", "variables", "double", "scalar", "scalars"),
)


class _Variables(list[str]):
    """An attribute whose value is the name of a tensor, or several."""


def read_legacy(data: bytes) -> Program:
    try:
        blocks = ProgramMessage.FromString(data).blocks
    except DecodeError:
        raise Malformed(f"its {len(data)} bytes are not a whole Paddle program") from None
    if not blocks:
        raise Malformed("it holds no Paddle program")
    return _Reader(blocks).read()


class _Reader:
    def __init__(self, blocks: Any) -> None:
        self.program = Program()
        self.blocks, self.ops = blocks, blocks[0].ops
        self.types: dict[str, TensorType] = {}
        for variable in (variable for block in blocks for variable in block.variables):
            if variable.type.kind == _DENSE_TENSOR:
                name = variable.name.decode()
                self.types.setdefault(name, tensor_type(variable.type.dense.tensor))
                if variable.persistable:
                    self.program.parameters[name] = self.types[name]
        # A variable may be assigned many times. Its last value keeps its name, as `outputs` would expect.
        self.current = {name: name for name in self.program.parameters}
        self.writes_left = Counter(n for op in self.ops for ns in _slots(op.outputs).values() for n in ns)
        self.inner_writes = count()
        self.entered = [0]

    def read(self) -> Program:
        feeds, fetches = [], []
        for index, op in enumerate(self.ops):
            try:
                kind, inputs, outputs = op.type.decode(), _slots(op.inputs), _slots(op.outputs)
                attributes = _attributes(op)
                if kind == "feed":
                    name = outputs["Out"][0]
                    feeds.append((int(attributes["col"]), name))
                    self.program.inputs[name], self.current[name] = self.types[name], name
                elif kind == "fetch":
                    name = inputs["X"][0]
                    fetches.append((int(attributes["col"]), name, self.tensor(name)))
                else:
                    self.program.ops.append(self.translate(kind, inputs, outputs, attributes))
            except (LookupError, TypeError, ValueError) as error:
                raise Malformed(f"op {index} is not well formed ({error!r})") from None
        self.program.inputs = {name: self.program.inputs[name] for _, name in sorted(feeds)}
        self.program.outputs = {name: tensor for _, name, tensor in sorted(fetches)}
        return self.program

    def translate(self, kind: str, inputs: Slots, outputs: Slots, attributes: dict[str, Any]) -> Op:
        if kind in ("conditional_block", "while") and "sub_block" in attributes:
            return self.control_flow(kind, inputs, outputs, attributes["sub_block"])
        form = LEGACY_OPS.get(kind)
        operands: list[Operand]
        if form is None:  # Control flow also lists variables that only its body assigns.
            operands = [self.current[n] for names in inputs.values() for n in names if n in self.current]
            if kind in ("conditional_block", "while"):
                operands += [self.current[n] for n in outputs.get("Out", []) if n in self.current]
        else:
            if form.adjust:
                form.adjust(attributes)
            operands = [self.operand(choices, inputs, attributes) for choices in form.operands.split()]
        written = {slot: [self.assign(name) for name in names] for slot, names in outputs.items() if names}

        results: list[str | list[str] | None] = []
        for slot in form.results.split() if form else []:
            names = written.pop(slot.rstrip("*"), None)
            results.append(names if slot.endswith("*") or names is None else names[0])
        results += written.values()
        if form:
            attributes = {form.renamed.get(name, name): value for name, value in attributes.items()}
        scope = str(attributes.get("struct_name") or attributes.get("op_namescope", "")).strip("/")
        op = Op(form.op if form else None, kind, "", operands, results, attributes)
        op.layer = "/".join(filter(None, [scope, *op.writes[:1]]))
        return op

    def control_flow(self, kind: str, inputs: Slots, outputs: Slots, index: int) -> Op:
        """A body works on the variables outside it. Those that it assigns become the op's results."""
        if index in self.entered:
            raise ValueError(f"block {index} holds itself")
        is_loop, outer, ops = kind == "while", self.current, self.blocks[index].ops
        [test] = inputs["Condition" if is_loop else "Cond"]
        assigned = dict.fromkeys(
            name for op in ops for names in _slots(op.outputs).values() for name in names
        )
        changed = [n for n in assigned if n in outer or (not is_loop and n in outputs.get("Out", ()))]
        self.entered.append(index)
        self.current = dict(outer)
        arguments = [self.assign(name) for name in changed if is_loop]
        inner = [
            self.translate(op.type.decode(), _slots(op.inputs), _slots(op.outputs), _attributes(op))
            for op in ops
        ]
        body = Block(arguments, inner, [self.tensor(name) for name in [test] * is_loop + changed])
        self.entered.pop()
        self.current = outer
        operands: list[Operand] = [self.tensor(name) for name in [test] + changed * is_loop]
        skipped = Block([], [], [outer.get(name) for name in changed])
        results: list[str | list[str] | None] = [self.assign(name) for name in changed]
        blocks = [body] if is_loop else [body, skipped]
        return Op("while" if is_loop else "if", kind, str([*results, kind][0]), operands, results, {}, blocks)

    def operand(self, choices: str, inputs: Slots, attributes: dict[str, Any]) -> Operand:
        for choice in choices.split("|"):
            if not choice.startswith("@"):
                if tensors := [self.tensor(name) for name in inputs.get(choice.rstrip("*"), [])]:
                    return tensors if choice.endswith("*") else tensors[0]
            elif isinstance(value := attributes.get(choice[1:]), _Variables):
                return [self.tensor(name) for name in value]
            elif value is not None:
                array = np.array(value, np.int64 if value == [] else None)
                if array.dtype.kind not in "bif":
                    raise TypeError(f"{choice[1:]} is not a number")
                return array
        return None

    def tensor(self, variable: str) -> str:
        if variable not in self.current:
            raise Malformed(f"{variable} is used before any op gives it")
        return self.current[variable]

    def assign(self, variable: str) -> str:
        is_inner = len(self.entered) > 1 or not self.writes_left[variable]
        self.writes_left[variable] -= not is_inner
        left = f"inner{next(self.inner_writes)}" if is_inner else self.writes_left[variable]
        is_source = variable in self.program.parameters or variable in self.program.inputs
        tensor = self.current[variable] = f"{variable}@{left}" if left or is_source else variable
        if variable in self.types and self.types[variable].shape == (1,):
            self.program.one_element.add(tensor)
        return tensor


def _slots(slots: Any) -> Slots:
    return {slot.name.decode(): [name.decode() for name in slot.variables] for slot in slots}


def _attributes(op: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for attribute in op.attributes:
        name = attribute.name.decode()
        if name == "op_callstack":
            continue
        field = _VALUE_FIELDS[attribute.kind]
        value = getattr(attribute, field)
        value = [_plain(item) for item in value] if field.endswith("s") else _plain(value)
        if field.startswith("variable"):
            value = _Variables(value if isinstance(value, list) else [value])
        found[name] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, int | float):
        return value
    return getattr(value, {1: "bool", 2: "long", 3: "double"}[value.kind])

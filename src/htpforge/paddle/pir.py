"""Read Paddle 3's JSON format (PIR)."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from htpforge.paddle.program import Block, Malformed, Op, Program, TensorType

Json = dict[str, Any]

_ELEMENT_TYPES = {
    "bool": "bool",
    "i8": "int8",
    "ui8": "uint8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}
# In-place ops that leave their operand's elements as they are.
_VIEWS = {"batch_norm_", "reshape_", "squeeze_", "unsqueeze_", "flatten_", "share_data_", "transpose_"}


def read_pir(data: bytes) -> Program:
    try:
        document = json.loads(data.decode())
    except json.JSONDecodeError as error:
        raise Malformed(f"its JSON breaks at byte {error.pos} of {len(data)} ({error.msg})") from None
    if b"\\u" in data:  # An escape may be half a surrogate pair, which no name or message can hold.
        json.dumps(document, ensure_ascii=False).encode()
    if document.get("base_code", {}).get("magic") != "pir":
        raise Malformed("it is JSON, but not a Paddle program")
    reader = _Reader()
    reader.program.old_slices = document["base_code"].get("version", 1) < 4
    for index, op in enumerate(document["program"]["regions"][0]["blocks"][0]["ops"]):
        try:
            reader.read(op)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Malformed(f"op {index} is not well formed ({error!r})") from None
    reader.program.outputs = {name: tensor for _, name, tensor in sorted(reader.fetches)}
    return reader.program


class _Reader:
    def __init__(self) -> None:
        self.program = Program()
        self.fetches: list[tuple[int, str, str]] = []
        self.values: dict[int, str | list[str]] = {}
        self.counts: Counter[str] = Counter()

    def read(self, op: Json) -> None:
        if op["#"] == "p":
            self.declare(self.program.parameters, op["A"][3], op["O"])
            return
        attributes = {entry["N"]: _attribute(entry["AT"]) for entry in op.get("A", [])}
        inputs = [self.operand(operand["%"]) for operand in op.get("I", [])]
        results = op.get("O", [])
        match op["#"], inputs:
            case "1.data" | "1.feed", _:
                self.declare(self.program.inputs, attributes["name"], results[0])
            case "0.parameter", _:
                self.declare(self.program.parameters, attributes["parameter_name"], results[0])
            case "1.fetch", [str(tensor)]:
                self.fetches.append((int(attributes["col"]), _text(attributes["name"]), tensor))
            case "0.shadow_output" | "0.set_parameter", _:
                pass
            case "0.combine", _:
                self.values[results[0]["%"]] = [_text(tensor) for tensor in inputs]
            case "0.slice", [list(tensors)]:
                self.values[results[0]["%"]] = tensors[attributes["index"]]
            case "0.split", [list(tensors)]:
                self.values.update(zip((result["%"] for result in results), tensors, strict=True))
            case _:
                self.add(op, inputs, attributes)

    def operand(self, value_id: int) -> str | list[str] | None:
        if value_id == 0:
            return None
        if value_id not in self.values:
            raise Malformed(f"value {value_id} is used before any op gives it")
        return self.values[value_id]

    def declare(self, table: dict[str, TensorType], name: object, result: Json) -> None:
        element, dims = result["TT"]["D"][:2]
        if not all(type(dim) is int and -1 <= dim < 2**63 for dim in dims):
            raise Malformed(f"{name} has the shape {dims}")
        table[_text(name)] = TensorType(_ELEMENT_TYPES[element["#"].removeprefix("0.t_")], tuple(dims))
        self.values[result["%"]] = _text(name)

    def add(self, op: Json, inputs: list[Any], attributes: Json) -> None:
        written_as = op["#"].partition(".")[2] or op["#"]
        kind = written_as.removesuffix("_")
        # PIR's values have no names. Ours are the layer's path, the op, and its number among its kind.
        path = attributes.pop("struct_name", "").strip("/")
        name = f"{path}/{kind}.{self.counts[kind]}".lstrip("/")
        self.counts[kind] += 1

        outputs: list[str | list[str] | None] = []
        for index, result in enumerate(op.get("O", [])):
            tensor = f"{name}.out{index}" if index else name
            is_list = result["TT"]["#"] == "0.t_vec"
            named = [f"{tensor}.{i}" for i in range(len(result["TT"]["D"]))] if is_list else tensor
            self.values[result["%"]] = named
            outputs.append(named)
        if outputs and (target := _overwritten(op)) in self.values:
            self.values[target] = self.values[op["O"][0]["%"]]

        # Control flow also gives anew what its body overwrites.
        targets = [each for each in dict.fromkeys(map(_overwritten, _nested_ops(op))) if each in self.values]
        blocks = [self.block(region["blocks"][0], name, targets, kind) for region in op.get("regions", [])]
        for target in targets:
            inputs += [self.values[target]] * (kind == "while")
            self.values[target] = f"{name}.out{len(outputs)}"
            outputs.append(self.values[target])
        self.program.ops.append(Op(kind, written_as, name, inputs, outputs, attributes, blocks))

    def block(self, block: Json, name: str, targets: list[int], kind: str) -> Block:
        outer = self.values, self.program.ops
        ids = [argument["#"] for argument in block.get("args", [])] + targets * (kind == "while")
        arguments = {each: f"{name}.arg{number}" for number, each in enumerate(ids)}
        self.values, self.program.ops, yielded = self.values | arguments, [], []
        for op in block["ops"]:
            if op["#"] == "2.yield":
                yielded = [operand["%"] for operand in op["I"]]
            else:
                self.read(op)
        results = [each and _text(self.operand(each)) for each in (*yielded, *targets)]
        found = Block(list(arguments.values()), self.program.ops, [each or None for each in results])
        self.values, self.program.ops = outer
        return found


def _overwritten(op: Json) -> int:
    """The id of the value that an in-place op changes, or 0."""
    name = op["#"].partition(".")[2]
    if not name.endswith("_") or name in _VIEWS or not op.get("I"):
        return 0
    return op["I"][1 if name == "assign_out_" else 0]["%"]


def _nested_ops(op: Json) -> Iterator[Json]:
    for region in op.get("regions", []):
        for block in region["blocks"]:
            for inner in block["ops"]:
                yield inner
                yield from _nested_ops(inner)


def _attribute(tagged: Json) -> Any:
    """The plain value. Numbers are read without regard to their tag, which differs between versions."""
    if "VD" in tagged:
        return float(tagged["VD"])
    if tagged["#"] == "0.a_array":
        return [_attribute(item) for item in tagged["D"]]
    if tagged["#"] == "1.a_scalar":  # [element type, value]
        return tagged["D"][-1]
    return tagged.get("D")


def _text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{value!r} is not a name")
    return value

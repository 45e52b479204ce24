"""Convert a Paddle inference model to ONNX, without Paddle."""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import htpforge.paddle.ops  # noqa: F401  (registers the converters)
from htpforge.api import OptionError
from htpforge.errors import UserError, did_you_mean
from htpforge.model.io import check_size
from htpforge.model.metadata import INFERENCE_YML, MOST_CONFIG_BYTES
from htpforge.paddle.builder import Builder, Value
from htpforge.paddle.control import branch, loop
from htpforge.paddle.legacy import read_legacy
from htpforge.paddle.locate import open_model, read_model_file
from htpforge.paddle.pir import read_pir
from htpforge.paddle.program import Block, Malformed, Op, Operand, Program, needed_for
from htpforge.paddle.refusals import cut_before, refusal, why_unknown
from htpforge.paddle.registry import CONVERTERS, Unsupported
from htpforge.paddle.tensors import unsqueeze
from htpforge.paddle.weights import read_weights
from htpforge.paddle.writing import write_model

OPSETS = range(13, 24)
DEFAULT_OPSET = 21

# What values of the wrong kind or size, in a file that parses, lead to.
_BAD_VALUES = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_BAD_NODES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def convert(
    path: Path | str,
    *,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    opset: int = DEFAULT_OPSET,
) -> onnx.ModelProto:
    """Convert the model in a folder, a file or an archive.

    outputs: tensors to end the graph at, in place of the model's own outputs.
    shapes:  input shapes to fix; a size of -1 stays as it is.
    """
    if opset not in OPSETS:
        raise OptionError("opset", f"opset {opset} is not supported.", f"Use {OPSETS[0]} to {OPSETS[-1]}.")
    with open_model(Path(path)) as files:
        program = read_program(files.graph)
        _fix_shapes(program, shapes or {})
        wanted = _choose_outputs(program, outputs) if outputs else program.outputs
        sizes = (math.prod(each.shape) * _working_width(each.dtype) for each in program.parameters.values())
        check_size(files.graph, sum(sizes))
        weights = read_weights(files.weights, program.parameters, files.graph)

        g = Builder(opset, program.old_slices)
        values = {name: Value(g, name, a.dtype, a.shape, a) for name, a in weights.items()}
        for name, declared in program.inputs.items():
            shape = tuple(f"{name}_dim{i}" if dim < 0 else dim for i, dim in enumerate(declared.shape))
            values[name] = Value(g, name, np.dtype(declared.dtype), shape)
        inputs = [values[name] for name in program.inputs]
        _convert_ops(g, files.graph, program, wanted, values, fixed_shapes=bool(shapes))
        results = {name: values[tensor] for name, tensor in wanted.items()}
        model = write_model(g, inputs, results, keep_unused_inputs=not outputs)
        if files.config:  # The samples stage takes its preprocessing from there.
            with files.config.open("rb") as config:  # That stage refuses a longer one, if it needs it.
                text = config.read(2 * MOST_CONFIG_BYTES).decode("utf-8-sig", errors="replace")
            model.metadata_props.add(key=INFERENCE_YML, value=text)
        return model


def _working_width(dtype: str) -> int:
    return 4 if dtype.endswith("float16") else np.dtype(dtype).itemsize


def read_program(graph: Path) -> Program:
    """Read either format, which the content tells apart."""
    data = read_model_file(graph).removeprefix(codecs.BOM_UTF8)
    # A protobuf starts with a newline and then a length, which may well be the byte `{`.
    is_json = data.startswith(b"{") or (graph.suffix == ".json" and data.lstrip().startswith(b"{"))
    try:
        if not data:
            raise Malformed("it is empty")
        program = read_pir(data) if is_json else read_legacy(data)
        if not program.outputs:
            raise Malformed("its program has no outputs")
    except (Malformed, *_BAD_VALUES) as error:
        cause = error if isinstance(error, Malformed) else f"it is not laid out as one ({error!r:.200})"
        raise UserError(
            f"{graph} is truncated, damaged or not a Paddle inference model: {cause}.",
            "Download or export the model again.",
        ) from None
    return program


def _fix_shapes(program: Program, shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        if name not in program.inputs:
            fix = f"{did_you_mean(name, program.inputs)} Its inputs are: {', '.join(program.inputs)}."
            raise OptionError(f"shapes.{name}", f"the model has no input {name}.", fix.strip())
        declared = program.inputs[name]
        pairs = list(zip(declared.shape, shape, strict=False))
        if len(shape) != len(declared.shape) or any(-1 not in pair and pair[0] != pair[1] for pair in pairs):
            raise OptionError(
                f"shapes.{name}",
                f"{list(shape)} does not fit the input {name}, which is {list(declared.shape)}.",
                "Keep its rank and its fixed sizes; only a -1 is free.",
            )
        program.inputs[name] = replace(declared, shape=tuple(max(pair) for pair in pairs))


def _choose_outputs(program: Program, names: Sequence[str]) -> dict[str, str]:
    known = {tensor: tensor for op in program.ops for tensor in op.writes} | program.outputs
    for name in names:
        if name not in known:
            fix = f"{did_you_mean(name, known)} Its own outputs are: {', '.join(program.outputs)}."
            raise OptionError("outputs", f"the model computes no tensor named {name}.", fix.strip())
    return {name: known[name] for name in names}


def _convert_ops(
    g: Builder,
    graph: Path,
    program: Program,
    outputs: Mapping[str, str],
    values: dict[str, Value],
    *,
    fixed_shapes: bool,
) -> None:
    """Add each op's results to `values`. After a refusal, go on with all that does not depend on it."""
    ops = program.ops_for(outputs.values())
    needed = {*outputs.values(), *(name for op in ops for name in op.reads)}
    refused: list[tuple[Op, Unsupported]] = []
    for op in ops:
        if unknown := list(_unknown_in(op)):
            refused += [(each, why_unknown(each)) for each in unknown]
        elif all(name in values for name in op.reads):
            try:
                with np.errstate(all="ignore"):
                    results = _convert_op(g, op, values, program.one_element)
                if missing := [name for name in op.writes if name in needed and name not in results]:
                    raise Unsupported(f"its extra result {missing[0]} is not supported")
                values.update(results)
            except Unsupported as reason:
                refused.append((op, reason))
            except (*_BAD_VALUES, *_BAD_NODES) as error:
                operands = ", ".join(f"{values[name].dtype}{list(values[name].shape)}" for name in op.reads)
                again = "the file may be damaged, so download or export the model again."
                raise UserError(
                    f"{graph}: {op.written_as} at {op.layer} is not valid for its operands ({operands}): "
                    f"{str(error).strip():.300}.",
                    f"Check `shapes`. If they are right, {again}" if fixed_shapes else again.capitalize(),
                ) from None
    if refused:
        raise refusal(graph, program, refused, cut_before(program, ops, outputs, values))


def _unknown_in(op: Op) -> Iterator[Op]:
    if op.type not in (("if", "while") if op.blocks else CONVERTERS):
        yield op
    for block in op.blocks:
        yield from (found for inner in needed_for(block.ops, block.results) for found in _unknown_in(inner))


def _convert_op(g: Builder, op: Op, values: Mapping[str, Value], one_element: set[str]) -> dict[str, Value]:
    def resolve(operand: Operand) -> Any:
        if isinstance(operand, np.ndarray):
            return g.constant(operand)
        if isinstance(operand, list):
            return [values[name] for name in operand]
        return None if operand is None else values[operand]

    def body(block: Block, arguments: Sequence[Value]) -> list[Value | None]:
        inner = {**values, **dict(zip(block.arguments, arguments, strict=True))}
        for each in needed_for(block.ops, block.results):
            try:
                inner |= _convert_op(g, each, inner, one_element)
            except Unsupported as reason:
                raise type(reason)(f"its {each.written_as} at {each.layer}: {reason}") from None
        return [inner[name] if name else None for name in block.results]

    g.scope = op.layer
    if op.blocks:
        test, *carried = map(resolve, op.inputs)
        bodies = [partial(body, block) for block in op.blocks]
        is_loop = op.type == "while"
        returned: Any = tuple(
            loop(g, test, carried, bodies[0]) if is_loop else branch(g, test, bodies[0], bodies[1])
        )
        g.scope = op.layer
    else:
        converter = CONVERTERS[str(op.type)]
        g.result_count = len(op.outputs[0]) if isinstance(op.outputs[0], list) else 1
        operands = [resolve(operand) for operand in op.inputs[: converter.operands]]
        named = {keyword: name for name, keyword in converter.attributes.items() if name in op.attributes}
        returned = converter.function(
            g, *operands, **{key: op.attributes[name] for key, name in named.items()}
        )
    results: dict[str, Any] = {}
    for names, result in zip(
        op.outputs, returned if isinstance(returned, tuple) else [returned], strict=False
    ):
        if isinstance(names, list) and result is not None:
            results.update(zip(names, result, strict=True))
        elif isinstance(names, str) and result is not None:
            results[names] = result
    for name, value in results.items():
        if value.rank == 0 and name in one_element:
            value = results[name] = unsqueeze(g, value, [0])
        if value.name.startswith(f"{g.scope}/"):  # Not an operand that was passed through.
            value.name = name
    return results

"""A model's inputs and outputs: cutting it at chosen tensors, and fixing its input shapes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from htpforge.api import OptionError
from htpforge.errors import UserError, did_you_mean
from htpforge.graph.editor import Editor, is_exit, set_contents
from htpforge.graph.values import dtype, first

Shapes = Mapping[str, Sequence[int]]


def cut(model: ir.Model, outputs: Sequence[str]) -> None:
    """End the graph at these tensors."""
    graph = model.graph
    tensors = {value.name: value for node in graph for value in node.outputs if value.name}
    for name in outputs:
        if name not in tensors:
            raise OptionError("outputs", f"no node of the model makes a tensor {name}.", _hint(graph, name))
    graph.outputs.clear()
    graph.outputs.extend(tensors[name] for name in dict.fromkeys(outputs))


def _hint(graph: ir.Graph, name: str) -> str:
    for node in graph:
        if node.name == name:
            return f"That is a node. Name its output: {', '.join(str(v.name) for v in node.outputs)}."
    close = did_you_mean(name, [value.name for node in graph for value in node.outputs if value.name])
    return close or f"The model's own outputs are {', '.join(str(v.name) for v in graph.outputs)}."


def drop_unused(model: ir.Model) -> None:
    """Remove the nodes and inputs that no output depends on."""
    common.RemoveUnusedNodesPass()(model)
    drop_unused_inputs(model.graph)


def drop_unused_inputs(graph: ir.Graph) -> None:
    for value in list(graph.inputs):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)


def check_names(graph: ir.Graph, option: str, given: Iterable[str]) -> None:
    names = [str(value.name) for value in graph.inputs]
    for name in given:
        if name not in names:
            fix = f"{did_you_mean(name, names)} Its inputs are {', '.join(names)}.".strip()
            raise OptionError(f"{option}.{name}", f"the model has no input {name}.", fix)


def pin(graph: ir.Graph, values: Mapping[str, Any], shapes: Shapes) -> None:
    """Make constants of inputs. One number fills a whole tensor."""
    check_names(graph, "values", values)
    for value in [value for value in graph.inputs if value.name in values]:
        name = str(value.name)
        dims = list(shapes.get(name) or _dims(value))
        try:
            given = np.array(values[name])
            data = given.astype(dtype(value))
            if data.dtype.kind != "f" and (data != given).any():
                raise ValueError
            free = given.shape if given.ndim == len(dims) else [1] * len(dims)
            sizes = [dim if isinstance(dim, int) else size for dim, size in zip(dims, free, strict=True)]
            data = data if value.shape is None else np.broadcast_to(data, sizes).copy()
        except (ValueError, OverflowError):
            raise OptionError(
                f"values.{name}",
                f"{values[name]} does not fit input {name}, which is {dtype(value)} {dims}.",
                "Give one number of that type, or lists in that shape.",
            ) from None
        graph.inputs.remove(value)
        set_contents(value, data, large=False)
        graph.register_initializer(value)


def fix_shapes(graph: ir.Graph, shapes: Shapes) -> None:
    """Give every input a static shape, or list the dimensions that are still free."""
    named: dict[str, int] = {}
    for value in graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype in (ir.DataType.STRING, 0):
            raise UserError(
                f"input {value.name} is not a tensor of numbers, and HTP takes nothing else.",
                "Export the model without the steps that read it.",
            )
        if value.name in shapes:
            given = [int(size) for size in shapes[str(value.name)]]
            _check_fit(value, given)
            named |= {
                dim: size for dim, size in zip(_dims(value), given, strict=False) if isinstance(dim, str)
            }
            value.shape = ir.Shape(given)
    if any(_free(value) for value in graph.inputs):
        raise _free_dimensions(graph, named)


def _dims(value: ir.Value) -> list[int | str | None]:
    """A size for each fixed dimension, and the name, if it has one, of each free one."""
    dims = list(value.shape or ())
    return [(dim if dim > 0 else None) if isinstance(dim, int) else dim.value for dim in dims]


def _free(value: ir.Value) -> bool:
    return value.shape is None or not all(isinstance(dim, int) for dim in _dims(value))


def _check_fit(value: ir.Value, given: list[int]) -> None:
    dims = _dims(value)
    if any(size < 1 for size in given):
        raise OptionError(f"shapes.{value.name}", f"{given} has a size under 1.", "HTP needs a fixed size.")
    fits = len(dims) == len(given) and all(
        dim == size or not isinstance(dim, int) for dim, size in zip(dims, given, strict=True)
    )
    if value.shape is not None and not fits:
        declared = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in dims)
        raise OptionError(
            f"shapes.{value.name}",
            f"{given} does not fit input {value.name}, which the model declares as [{declared}].",
            "Choose only the sizes marked ?, or export the model with the shape you want.",
        )


def _free_dimensions(graph: ir.Graph, named: Mapping[str, int]) -> UserError:
    lines, yaml = [], []
    for value in graph.inputs:
        sizes = []
        for axis, dim in enumerate(_dims(value)):
            if isinstance(dim, int):
                sizes.append(str(dim))
                continue
            lines.append(f"  {value.name}: axis {axis}" + (f" ({dim})" if dim else ""))
            label = dim if dim and dim.isidentifier() else "size"
            is_batch = axis == 0 and (len(_dims(value)) > 1 or "batch" in label.lower())
            sizes.append(str(named[dim]) if dim and dim in named else "1" if is_batch else f"<{label}>")
        if value.shape is None:
            lines.append(f"  {value.name}: every axis (the model does not say how many)")
            sizes = ["<size>", "..."]
        yaml.append(f"    {_yaml_key(str(value.name))}: [{', '.join(sizes)}]")
    ask = ", with a number for each <...>" if any("<" in line for line in yaml) else ""
    return OptionError(
        "shapes",
        "\n".join(["HTP needs fixed shapes, but these input dimensions are free:", *lines]),
        "\n".join([f"Add this to the stage{ask}:", "with:", "  shapes:", *yaml]),
    )


def _yaml_key(name: str) -> str:
    special = name.lower() in ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name) and not special else json.dumps(name)


def guard_outputs(g: Editor) -> None:
    """Put each output behind an Identity, so that rewrites need not treat outputs apart."""
    for index, value in enumerate(g.graph.outputs):
        guard = ir.node("Identity", [value], name=g.unique(f"{value.name}/Identity"))
        if value.is_graph_input():
            raise UserError(
                f"output {value.name} is also an input, which a QNN graph does not allow.",
                "List the other outputs in `outputs`.",
            )
        g.graph.outputs[index], guard.outputs[0].type = guard.outputs[0], value.type
        guard.outputs[0].name, value.name = value.name, g.unique(f"{value.name}_inner")
        g.graph.append(guard)


def unguard_outputs(graph: ir.Graph) -> None:
    """Take those Identities away, except where an output is an input, a constant or another output."""
    for guard in [node for node in graph if is_exit(node)]:
        value, output = first(guard), guard.outputs[0]
        if value.producer() is not None and not value.is_graph_output():
            graph.outputs[list(graph.outputs).index(output)] = value
            graph.remove(guard, safe=True)
            value.name = output.name

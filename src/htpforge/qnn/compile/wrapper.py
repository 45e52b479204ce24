"""model_ctx.onnx: the model with which stock ONNX Runtime runs one graph of a context binary."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.errors import UserError
from htpforge.model.regions import Placement, substituted
from htpforge.qnn.compile.context import Info

OPSET, IR_VERSION = 21, 10


def wrap_whole(
    info: Info, graphs: Sequence[Info], host: onnx.ModelProto, binary: str
) -> tuple[onnx.ModelProto, Info]:
    """The wrapper of a model with nodes on the CPU, and its entry for context.json's `placement`."""
    placement = Placement.of(host)
    assert placement
    whole = substituted(host, [wrap(info, graph, binary, is_main=graph is graphs[0]) for graph in graphs])
    whole.ClearField("metadata_props")

    def port(value: onnx.ValueInfoProto) -> Info:
        tensor = value.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else None
        source = {"name": value.name, "dtype": dtype, "shape": shape, "permutation": list(range(len(shape)))}
        return {"source": source}

    name = graphs[0]["name"] if len(graphs) == 1 else re.sub(r"_0(?=_|$)", "", graphs[0]["name"], count=1)
    ends = {"inputs": list(map(port, whole.graph.input)), "outputs": list(map(port, whole.graph.output))}
    return whole, {
        "name": name,
        "axes": graphs[0]["axes"],
        **placement.entry([g["name"] for g in graphs]),
        **ends,
    }


def wrap(info: Info, graph: Info, binary: str | bytes, *, is_main: bool = True) -> onnx.ModelProto:
    """It has the float model's inputs and outputs. `binary` is a path from its folder, or bytes to embed.

    Of several graphs in one model, the main one loads the binary for all.
    """
    builder = _Builder(graph)
    inputs = [builder.enter(port) for port in graph["inputs"]]
    position = len(builder.nodes)
    outputs = [builder.leave(port) for port in graph["outputs"]]
    attributes: dict[str, Any] = {
        "source": "Qnn",
        "main_context": int(is_main),
        "embed_mode": int(isinstance(binary, bytes)),
        "ep_cache_context": binary,
        "ep_sdk_version": info["qnn_build"],
    }
    if builder.renamed:
        attributes["io_name_overrides"] = "".join(f"{ours}={its};" for ours, its in builder.renamed.items())
    node = helper.make_node("EPContext", inputs, outputs, graph["name"], domain="com.microsoft", **attributes)
    builder.nodes.insert(position, node)
    body = helper.make_graph(
        builder.nodes,
        graph["name"],
        [_value(port["source"]["name"], port["source"]) for port in graph["inputs"]],
        [_value(port["source"]["name"], port["source"]) for port in graph["outputs"]],
        builder.constants,
        value_info=builder.values,
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="htpforge")


Step = tuple[str, list[np.ndarray], dict[str, Any]]  # an op, its constant inputs, its attributes


class _Builder:
    """The nodes around the EPContext node. Transposes work on the binary's type, which is the narrower."""

    def __init__(self, graph: Info) -> None:
        ports = [*graph["inputs"], *graph["outputs"]]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.values: list[onnx.ValueInfoProto] = []
        self.renamed: dict[str, str] = {}
        self._fed = {port["source"]["name"] for port in graph["inputs"]}
        self._outer = {port["source"]["name"] for port in ports}
        self._taken = self._outer | {port["name"] for port in ports}

    def enter(self, port: Info) -> str:
        source, (permutation, shape) = port["source"], _layout(port)
        steps = _conversion(port, "QuantizeLinear", port["dtype"])
        if shape != source["shape"]:
            steps.append(("Reshape", [np.array(shape, np.int64)], {}))
        if permutation != sorted(permutation):
            steps.append(("Transpose", [], {"perm": np.argsort(permutation).tolist()}))
        inner = self._inner_name(port, steps)
        self._chain(source["name"], steps, inner)
        return inner

    def leave(self, port: Info) -> str:
        source, (permutation, shape) = port["source"], _layout(port)
        steps: list[Step] = []
        if permutation != sorted(permutation):
            steps.append(("Transpose", [], {"perm": permutation}))
        if shape != source["shape"]:
            steps.append(("Reshape", [np.array(source["shape"], np.int64)], {}))
        steps += _conversion(port, "DequantizeLinear", source["dtype"])
        inner = self._inner_name(port, steps)
        if source["name"] not in self._fed:  # An output that is an input too has its value already.
            self._chain(inner, steps, source["name"])
        return inner

    def _inner_name(self, port: Info, steps: list[Step]) -> str:
        """The provider binds by the binary's names. Where the float model has one too, it is told of ours."""
        name = port["name"]
        if not steps and name == port["source"]["name"]:
            return name
        if name in self._outer:
            if ";" in name:
                raise UserError(
                    f"ONNX Runtime cannot bind the binary's tensor {name!r}, as its name has a semicolon.",
                    "Rename that input or output in the source model.",
                )
            name = self._fresh(f"{name.replace('=', '_')}_qnn")
            self.renamed[name] = port["name"]
        self.values.append(_value(name, port))
        return name

    def _chain(self, start: str, steps: list[Step], end: str) -> None:
        if not steps and start != end:
            steps = [("Identity", [], {})]
        for index, (op, arrays, attributes) in enumerate(steps, 1):
            constants = [numpy_helper.from_array(array, self._fresh(f"{end}_{op}_arg")) for array in arrays]
            self.constants += constants
            result = end if index == len(steps) else self._fresh(f"{end}_{op}")
            inputs = [start, *(constant.name for constant in constants)]
            self.nodes.append(helper.make_node(op, inputs, [result], **attributes))
            start = result

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _layout(port: Info) -> tuple[list[int], list[int]]:
    """The permutation to the source's layout, and the shape that it gives."""
    permutation = list(port["source"]["permutation"] or range(len(port["shape"])))
    return permutation, [port["shape"][axis] for axis in permutation]


def _conversion(port: Info, op: str, target: str) -> list[Step]:
    def cast(dtype: str) -> Step:
        return "Cast", [], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}

    outer, encoding = port["source"]["dtype"], port["encoding"]
    if encoding is None:
        return [] if outer == port["dtype"] else [cast(target)]
    if np.dtype(port["dtype"]).itemsize > 2:
        raise UserError(
            f"Tensor {port['name']!r} is quantized to {port['dtype']}, which ONNX cannot express."
        )
    step: Step = (
        op,
        [np.array(encoding["scale"], np.float32), np.array(-encoding["offset"], port["dtype"])],
        {},
    )
    if outer == "float32":
        return [step]
    return [cast("float32"), step] if op == "QuantizeLinear" else [step, cast(outer)]


def _value(name: str, described: Info) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(described["dtype"]))
    return helper.make_tensor_value_info(name, dtype, described["shape"])

"""model.cpp, in the form that Qualcomm's converter writes and qnn-model-lib-generator compiles.

A model's names appear only in escaped string literals, and cleaned in the names of functions and weights.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson

from htpforge.qnn.formats.weights import identifiers
from htpforge.qnn.graph import DataType, Graph, Node, Role, Scalar, Tensor
from htpforge.qnn.sdk.capi import OP_PACKAGE

_ROLES = {
    Role.INPUT: "APP_WRITE",
    Role.OUTPUT: "APP_READ",
    Role.INTERMEDIATE: "NATIVE",
    Role.CONSTANT: "STATIC",
    Role.NULL: "NULL",
}

_HEAD = """\
// Written by htpforge. The weights are in model.bin.
#include "QnnOpDef.h"
#include "QnnModel.hpp"

#define DO_GRAPH_NODE_VALIDATIONS 1

using namespace qnn_wrapper_api;
const __attribute__((visibility("default"))) char* QNN_SDK_VERSION = "htpforge";
extern "C" {
"""

_TAIL = """\
QNN_API
ModelError_t QnnModel_composeGraphs(Qnn_BackendHandle_t backendHandle, QNN_INTERFACE_VER_TYPE interface,
    Qnn_ContextHandle_t contextHandle, const GraphConfigInfo_t** graphsConfigInfo,
    const uint32_t numGraphsConfigInfo, GraphInfoPtr_t** graphsInfo, uint32_t* numGraphsInfo, bool debug,
    QnnLog_Callback_t logCallback, QnnLog_Level_t maxLogLevel) {{
  ModelError_t err = MODEL_NO_ERROR;
  QnnModel model;
  const QnnGraph_Config_t** graphConfigs = nullptr;
  VALIDATE(getQnnGraphConfigFromInfo({name}, graphsConfigInfo, numGraphsConfigInfo, graphConfigs), err);
  VALIDATE(model.initialize(backendHandle, interface, contextHandle, {name}, debug,
                            DO_GRAPH_NODE_VALIDATIONS, graphConfigs), err);
{calls}
  VALIDATE(getGraphInfoFromModels(&model, 1, graphsInfo), err);
  *numGraphsInfo = 1;
  return err;
}}

QNN_API
ModelError_t QnnModel_freeGraphsInfo(GraphInfoPtr_t** graphsInfo, uint32_t numGraphsInfo) {{
  return qnn_wrapper_api::freeGraphsInfo(graphsInfo, numGraphsInfo);
}}

}}
"""


def model_cpp(graph: Graph) -> str:
    """Tensors are created in the order that `native.py` uses, so both give the same binary."""
    tensor_ids, node_ids = identifiers(graph.tensors), identifiers(node.name for node in graph.nodes)
    functions: dict[str, list[str]] = {}

    def add_tensors(names: Iterable[str]) -> None:
        for name in names:
            tensor, function = graph.tensors[name], f"addTensor_{tensor_ids[name]}"
            if tensor.role not in (Role.INTERMEDIATE, Role.OUTPUT) and function not in functions:
                functions[function] = _add_tensor(tensor, tensor_ids[name])

    add_tensors(tensor.name for tensor in graph.inputs)
    for node in graph.nodes:
        add_tensors(node.inputs)
        functions[f"addNode_{node_ids[node.name]}"] = _add_node(node, graph)
    calls = "\n".join(f"  VALIDATE({function}(model), err);" for function in functions)
    bodies = [_function(name, body) for name, body in functions.items()]
    return "\n".join([_HEAD, *bodies, _TAIL.format(name=c_string(graph.name), calls=calls)])


def _function(name: str, body: list[str]) -> str:
    lines = "\n".join(["ModelError_t err = MODEL_NO_ERROR;", *body, "return err;"]).replace("\n", "\n  ")
    return f"static ModelError_t {name}(QnnModel& model) {{\n  {lines}\n}}\n"


def _add_tensor(tensor: Tensor, identifier: str) -> list[str]:
    lines: list[str] = []
    buffer = (f"BINVARSTART({identifier})", f"BINLEN({identifier})") if tensor.role is Role.CONSTANT else None
    value = _tensor(lines, tensor, "tensor", buffer)
    return [*lines, f"VALIDATE(model.addTensor({c_string(tensor.name)}, {value}), err);"]


def _add_node(node: Node, graph: Graph) -> list[str]:
    lines = [f"// From {c_string(node.origin)}"] if node.origin else []
    params = [_param(lines, *item, f"param{i}") for i, item in enumerate(sorted(node.params.items()))]
    outputs = [_tensor(lines, graph.tensors[name], f"output{i}") for i, name in enumerate(node.outputs)]
    inputs = [c_string(name) for name in node.inputs]
    arguments = [
        f"{_array(lines, 'Qnn_Param_t', 'params', params, one_a_line=True)}, {len(params)}",
        f"{_array(lines, 'const char*', 'inputs', inputs)}, {len(inputs)}",
        f"{_array(lines, 'Qnn_Tensor_t', 'outputs', outputs, one_a_line=True)}, {len(outputs)}",
    ]
    names = ", ".join(c_string(text) for text in (node.name, OP_PACKAGE.decode(), node.type))
    return [
        *lines,
        f"VALIDATE(model.addNode(QNN_OPCONFIG_VERSION_1, {names},\n    {', '.join(arguments)}), err);",
    ]


def _param(lines: list[str], name: str, value: Scalar | Tensor, label: str) -> str:
    if isinstance(value, Scalar):
        ctype, [literal] = _literals(value.value, value.dtype)
        member = "bool8" if value.dtype is DataType.BOOL_8 else ctype.removesuffix("_t")
        scalar = f"(Qnn_Scalar_t) {{QNN_DATATYPE_{value.dtype.name}, {{.{member}Value = {literal}}}}}"
        return f"{{.paramType=QNN_PARAMTYPE_SCALAR, .name={c_string(name)}, {{.scalarParam= {scalar}}}}}"
    ctype, literals = _literals(value.data, value.dtype)
    data = _array(lines, ctype, f"data_{label}", literals)
    buffer = (f"(uint8_t*){data}", str(len(literals) * value.dtype.numpy.itemsize)) if literals else None
    tensor = _tensor(lines, value, label, buffer)
    return f"{{.paramType=QNN_PARAMTYPE_TENSOR, .name={c_string(name)}, {{.tensorParam={tensor}}}}}"


def _tensor(lines: list[str], tensor: Tensor, label: str, buffer: tuple[str, str] | None = None) -> str:
    """The tensor's initializer. The arrays that it points to are declared in `lines`."""
    dimensions = _array(lines, "uint32_t", f"dimensions_{label}", [str(extent) for extent in tensor.shape])
    data, size = buffer or ("nullptr", "0")
    return (
        f"(Qnn_Tensor_t) {{.version= QNN_TENSOR_VERSION_2, {{.v2= {{\n"
        f"    .id=0, .name= {c_string(tensor.name)}, .type= QNN_TENSOR_TYPE_{_ROLES[tensor.role]},\n"
        f"    .dataFormat= QNN_TENSOR_DATA_FORMAT_DENSE, .dataType= QNN_DATATYPE_{tensor.dtype.name},\n"
        f"    .quantizeParams= {{{_quantization(lines, tensor, label)}}},\n"
        f"    .rank= {len(tensor.shape)}, .dimensions={dimensions}, .memType= QNN_TENSORMEMTYPE_RAW,\n"
        f"    {{.clientBuf= {{.data={data}, .dataSize={size}}}}}, .isDynamicDimensions= nullptr,\n"
        "    .sparseParams= {QNN_SPARSE_LAYOUT_UNDEFINED,"
        " .hybridCoo= {.numSpecifiedElements= 0, .numSparseDimensions= 0}},\n"
        "    .isProduced= 0}}}"
    )


def _quantization(lines: list[str], tensor: Tensor, label: str) -> str:
    encoding = tensor.encoding and tensor.encoding.in_bytes
    if encoding is None:
        kind, value = "UNDEFINED", ".scaleOffsetEncoding= {.scale= 0.0f, .offset= 0}"
    else:
        scales = _literals(encoding.scale, DataType.FLOAT_32)[1]
        offsets = (-encoding.zero_point).tolist()
        pairs = [f"{{.scale= {s}, .offset= {o}}}" for s, o in zip(scales, offsets, strict=True)]
        kind, value = "SCALE_OFFSET", f".scaleOffsetEncoding= {pairs[0]}"
        if (own := tensor.encoding) and own.block_size:
            array = _array(lines, "Qnn_ScaleOffset_t", f"scaleOffset_{label}", pairs, one_a_line=True)
            steps = _literals(np.rint(own.block_steps), DataType.UINT_8)[1]
            lines.append(
                f"Qnn_BlockwiseExpansion_t blocks_{label} = {{{encoding.axis}, {array}, "
                f"{len(steps) // len(pairs)}, 4, QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8, "
                f"{{{_array(lines, 'static uint8_t', f'steps_{label}', steps)}}}}};"
            )
            kind, value = "BLOCKWISE_EXPANSION", f".blockwiseExpansion= &blocks_{label}"
        elif own and own.bits == 4:
            array = _array(lines, "float", f"scales_{label}", scales)
            fields = (
                f".bitwidth= 4, .axis= {own.axis}, .numElements= {len(scales)}, .scales={array}, "
                ".offsets=nullptr"
            )
            kind, value = "BW_AXIS_SCALE_OFFSET", f".bwAxisScaleOffsetEncoding= {{{fields}}}"
        elif encoding.axis is not None:
            array = _array(lines, "Qnn_ScaleOffset_t", f"scaleOffset_{label}", pairs, one_a_line=True)
            fields = f".axis= {encoding.axis}, .numScaleOffsets= {len(pairs)}, .scaleOffset={array}"
            kind, value = "AXIS_SCALE_OFFSET", f".axisScaleOffsetEncoding= {{{fields}}}"
    definition = "DEFINED" if encoding else "UNDEFINED"
    return f"QNN_DEFINITION_{definition}, QNN_QUANTIZATION_ENCODING_{kind},\n        {{{value}}}"


def _array(lines: list[str], ctype: str, name: str, items: list[str], *, one_a_line: bool = False) -> str:
    """Declare an array, and give the expression for it. C++ has no empty arrays."""
    if not items:
        return "nullptr"
    body = "\n  " + ",\n  ".join(items) + ",\n" if one_a_line else ", ".join(items)
    lines.append(f"{ctype} {name}[] = {{{body}}};")
    return name


def _literals(values: Any, dtype: DataType) -> tuple[str, list[str]]:
    """The C type, and a literal for each value. C has no half type, so those are written as their bits."""
    array = np.asarray(values, dtype.numpy).ravel()
    if dtype is DataType.FLOAT_32:  # In the fewest digits that bring each back exactly.
        texts = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode().split(",")
        pairs = zip(texts, array.tolist(), strict=False)
        return "float", [f"{text}f" if math.isfinite(x) else _not_finite(x) for text, x in pairs]
    if array.dtype.kind in "fb":
        array = array.view(f"u{array.itemsize}")
    return f"{array.dtype.name}_t", [str(value) for value in array.tolist()]


def _not_finite(value: float) -> str:
    return '__builtin_nanf("")' if math.isnan(value) else f"{'-' if value < 0 else ''}__builtin_inff()"


def c_string(text: str) -> str:
    """Octal escapes have a fixed length, unlike hex ones. A question mark could start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'

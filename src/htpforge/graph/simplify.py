"""Any ONNX model to a static one: fixed shapes, opset 21, folded constants and the exact rewrites for HTP."""

import gc
import json
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from htpforge.errors import BuildWarning, UserError
from htpforge.graph import check, interface
from htpforge.graph.editor import Editor
from htpforge.graph.freeze import freeze
from htpforge.graph.operator_form import is_quantized_operator
from htpforge.graph.passes import quantized
from htpforge.graph.prepare import prepare
from htpforge.graph.rewrite import rewrite
from htpforge.graph.values import IR_VERSION, OPSET, operands
from htpforge.model.io import load
from htpforge.model.metadata import FLAG_INPUTS

Source = Path | str | onnx.ModelProto
_MANY_WEIGHTS = 4_000_000
_REPORT = "This is a bug in htpforge: please report it with the model."


def simplify(source: Source, **options: Any) -> onnx.ModelProto:
    return with_reference(source, **options)[0]


def with_reference(
    source: Source,
    *,
    shapes: interface.Shapes | None = None,
    outputs: Sequence[str] | None = None,
    binary_masks: bool = True,
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The static form of a model, and the model with no rewrite, which that was checked against.

    shapes:  sizes for the inputs that have free dimensions.
    outputs: tensors to end the graph at, in place of the model's own outputs.
    binary_masks: whether an input that masks a Softmax may be taken to hold only 0 and 1.
    """

    def read() -> tuple[ir.Model, onnx.ModelProto]:
        if isinstance(source, onnx.ModelProto):
            proto = onnx.ModelProto()
            proto.CopyFrom(source)
            return prepare(proto, "the model", shapes or {}, outputs or ())
        return prepare(load(Path(source)), str(source), shapes or {}, outputs or ())

    def only_frozen() -> onnx.ModelProto:
        return _finish(_frozen(read()[0]), metadata)

    model, original = read()
    metadata = dict(model.metadata_props)
    # Integer kernels round, and on some processors saturate, in their own ways, and some crash on inputs that
    # may be left out. So quantized operators are compared in the form that defines them.
    if any(map(is_quantized_operator, model.graph.all_nodes())):
        original = only_frozen()
    g = _frozen(model)
    g.may_take_flags = binary_masks
    rewrite(g)
    flags = g.flags
    result = _finish(g, metadata | ({FLAG_INPUTS: json.dumps(sorted(flags))} if flags else {}))
    del model, g
    if sum(math.prod(tensor.dims) for tensor in result.graph.initializer) > _MANY_WEIGHTS:
        gc.collect()  # the graph is full of cycles, and holds a copy of the weights

    try:
        difference = check.compare(original, result, flags)
    except check.SourceDoesNotRun as reason:
        print(f"ONNX Runtime cannot run the model as saved ({reason}). Checking it at opset {OPSET} instead.")
        original = only_frozen()
        difference = _compare(original, result, flags)
    if difference is None:
        return result, original
    text = f"The rewrites for HTP are left out, because with them {difference}. {_REPORT}"
    warnings.warn(text, BuildWarning, stacklevel=2)
    result = only_frozen()
    if (difference := _compare(original, result, set())) is None:
        return result, original
    raise UserError(
        f"the simplified model does not compute what its source does: {difference}.",
        f"{_REPORT} Meanwhile, `outputs` can cut the graph before that tensor.",
    )


def _frozen(model: ir.Model) -> Editor:
    g = Editor(model.graph)
    model.graph.initializers.clear()  # those that are left at the end are listed again
    interface.guard_outputs(g)
    freeze(g, model.opset_imports[""])
    while g.sweep(quantized.RULES):
        pass
    return g


def _compare(original: onnx.ModelProto, result: onnx.ModelProto, flags: set[str]) -> check.Difference | None:
    try:
        return check.compare(original, result, flags)
    except check.SourceDoesNotRun as reason:
        raise UserError(
            f"the model does not run in ONNX Runtime, so nothing can be checked against it: {reason}",
            "Check that `shapes` gives sizes that the model takes, or cut the graph earlier with `outputs`.",
        ) from None


def _finish(g: Editor, metadata: dict[str, str]) -> onnx.ModelProto:
    graph = g.graph
    interface.unguard_outputs(graph)
    interface.drop_unused_inputs(graph)
    for node in graph:
        for value in operands(node):
            if value.const_value is not None and not value.is_initializer():
                graph.register_initializer(value)
    graph.name = "main"
    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="htpforge")
    # Exporters leave stack traces there, with their authors' paths.
    common.ClearMetadataAndDocStringPass()(model)
    model.metadata_props.update(metadata)
    return ir.to_proto(model)

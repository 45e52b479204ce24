"""Any ONNX model to a static one: fixed shapes, opset 21, folded constants and the exact rewrites for HTP."""

import gc
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from htpforge.errors import BuildWarning, UserError
from htpforge.graph import check, interface, partition, support
from htpforge.graph.editor import Editor
from htpforge.graph.freeze import freeze
from htpforge.graph.passes import quantized
from htpforge.graph.prepare import prepare, read_weights
from htpforge.graph.readers.operator_form import is_quantized_operator
from htpforge.graph.readers.registry import MICROSOFT
from htpforge.graph.readers.restored import DYNAMIC
from htpforge.graph.rewrite import rewrite
from htpforge.graph.support import Blocker
from htpforge.graph.values import IR_VERSION, OPSET, operands
from htpforge.model import regions
from htpforge.model.io import load
from htpforge.model.metadata import FLAG_INPUTS

Source = Path | str | onnx.ModelProto
Trial = Callable[[onnx.ModelProto], list[Blocker]]

_REPORT = "This is a bug in htpforge: please report it with the model."


def simplify(source: Source, **options: Any) -> onnx.ModelProto:
    return with_reference(source, **options)[0]


def with_reference(
    source: Source,
    *,
    shapes: interface.Shapes | None = None,
    outputs: Sequence[str] | None = None,
    binary_masks: bool = True,
    values: Mapping[str, Any] | None = None,
    cpu_fallback: bool = False,
    unlowerable: Trial = lambda _: [],
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The static form of a model, and the model with no rewrite, which that was checked against.

    shapes:  sizes for the inputs that have free dimensions.
    outputs: tensors to end the graph at, in place of the model's own outputs.
    binary_masks: whether an input that masks a Softmax may be taken to hold only 0 and 1.
    values:  constants to put in the place of inputs.
    cpu_fallback: whether what HTP cannot run stays in the model, which then records its `Placement`.
    unlowerable:  names the nodes of a static model that the stages after this one would refuse.
    """
    given = shapes or {}, outputs or (), binary_masks, values or {}
    result, original, blockers = _simplified(source, *given, "always" if cpu_fallback else "unless blocked")
    if not (blockers or cpu_fallback):
        return result, original
    blockers += _refused_later(result, blockers, unlowerable)
    placement = partition.place(result, blockers) if cpu_fallback else None
    if not cpu_fallback or any(blocker.why == support.UNKNOWN for blocker in blockers):
        raise refusal(result, blockers)
    if placement and not placement.regions:
        raise UserError(
            "\n".join(
                ["nothing is left for HTP once these nodes are on the CPU:", *support.listing(blockers)]
            ),
            "Export the model so that its layers have fixed shapes, outside any loop or branch.",
        )
    if placement:
        placement.record(result)
    return result, original


def blockers_in(
    source: Source, shapes: interface.Shapes, values: Mapping[str, Any], unlowerable: Trial
) -> tuple[onnx.ModelProto, list[Blocker]]:
    """The simplified model, unchecked, and all its nodes that HTP cannot run."""
    result, _, blockers = _simplified(source, shapes, (), True, values, "never")
    return result, blockers + _refused_later(result, blockers, unlowerable)


def _refused_later(model: onnx.ModelProto, blockers: Sequence[Blocker], unlowerable: Trial) -> list[Blocker]:
    flow = partition.Flow(model)
    core = flow.region(flow.unblocked(blockers))
    return unlowerable(regions.extract(model, core.inputs, core.outputs)) if core.outputs else []


def refusal(model: onnx.ModelProto, blockers: Sequence[Blocker]) -> UserError:
    """The error that names the blockers, and the ways round them."""
    flow, switches = partition.Flow(model), dict[str, str]()
    for node in (node for node in flow.nodes if node.op == "If"):
        test = regions.leading_to(model.graph.node, node.inputs[:1], ())
        read = {*node.inputs[:1], *(name for each in test for name in each.input)}
        if all(flow.size([name]) == 1 for name in read.intersection(flow.net.inputs)):
            switches |= {name: node.name for name in flow.net.inputs if name in read}
    best = flow.first_stretch(blockers)
    is_useful = best.share and any(map(flow.net.is_activation, best.outputs))
    return support.refusal(blockers, best.outputs if is_useful else [], best.share, switches)


def _simplified(
    source: Source,
    shapes: interface.Shapes,
    outputs: Sequence[str],
    binary_masks: bool,
    values: Mapping[str, Any],
    checked: Literal["always", "unless blocked", "never"],
) -> tuple[onnx.ModelProto, onnx.ModelProto, list[Blocker]]:
    def read() -> tuple[ir.Model, onnx.ModelProto]:
        if isinstance(source, onnx.ModelProto):
            proto = onnx.ModelProto()
            proto.CopyFrom(source)
            return prepare(proto, "the model", shapes, outputs, values)
        return prepare(load(Path(source)), str(source), shapes, outputs, values)

    def only_frozen() -> onnx.ModelProto:
        return _finish(_frozen(read()[0])[0], metadata)

    model, original = read()
    metadata = dict(model.metadata_props)
    if is_dynamic := _is_dynamic(model):
        text = (
            "The model is quantized dynamically, which HTP cannot do. Its weights are restored to float, and "
            "verify compares with that model. Starting from the float model is more accurate."
        )
        warnings.warn(text, BuildWarning, stacklevel=2)
    # Integer kernels round, and on some processors saturate, in their own ways, and some crash on inputs that
    # may be left out. So quantized operators are compared in the form that defines them.
    if is_dynamic or any(
        is_quantized_operator(n) or n.op_type == "MatMulNBits" for n in model.graph.all_nodes()
    ):
        original = only_frozen()
    g, blockers = _frozen(model)
    if blockers and checked == "unless blocked" and all(blocker.is_static for blocker in blockers):
        print("Left as they are, for `backend: ort`:", *support.listing(blockers), sep="\n")
        blockers = []
    may_be_flags = g.may_be_flags if binary_masks else set()
    if blockers:
        result, flags = _rewritten_between(_finish(g, metadata), blockers, may_be_flags)
    else:
        g.may_be_flags = may_be_flags
        rewrite(g)
        result, flags = _finish(g, metadata), g.flags
    if flags:
        metadata_props = sorted((metadata | {FLAG_INPUTS: json.dumps(sorted(flags))}).items())
        onnx.helper.set_model_props(result, dict(metadata_props))
    can_run = all(blocker.why != support.UNKNOWN for blocker in blockers)
    if checked == "never" or (blockers and not (checked == "always" and can_run)):
        return result, original, blockers
    del model, g
    if not check.is_small(result):
        gc.collect()  # the graph is full of cycles, and holds a copy of the weights

    try:
        difference = check.compare(original, result, flags)
    except check.SourceDoesNotRun as reason:
        print(f"ONNX Runtime cannot run the model as saved ({reason}). Checking it at opset {OPSET} instead.")
        original = only_frozen()
        difference = _compare(original, result, flags)
    if difference is None:
        return result, original, blockers
    text = f"The rewrites for HTP are left out, because with them {difference}. {_REPORT}"
    warnings.warn(text, BuildWarning, stacklevel=2)
    result = only_frozen()
    if (difference := _compare(original, result, set())) is None:
        return result, original, blockers
    raise UserError(
        f"the simplified model does not compute what its source does: {difference}.",
        f"{_REPORT} Meanwhile, `outputs` can cut the graph before that tensor.",
    )


def _is_dynamic(model: ir.Model) -> bool:
    return any(node.op_type in DYNAMIC for node in model.graph)


def _frozen(model: ir.Model) -> tuple[Editor, list[Blocker]]:
    g = Editor(model.graph)
    g.restores_weights = _is_dynamic(model)
    model.graph.initializers.clear()  # those that are left at the end are listed again
    interface.guard_outputs(g)
    blockers = freeze(g, model.opset_imports[""])
    while not blockers and g.sweep(quantized.RULES):
        pass
    return g, blockers


def _rewritten_between(
    whole: onnx.ModelProto, blockers: Sequence[Blocker], may_be_flags: set[str]
) -> tuple[onnx.ModelProto, set[str]]:
    """The rewrites need fixed shapes, so they get the nodes that have those as one model. Also its flags."""
    flow = partition.Flow(whole)
    core = flow.region(flow.unblocked(blockers))
    if not core.outputs:
        return whole, set()
    model = ir.serde.deserialize_model(regions.extract(whole, core.inputs, core.outputs))
    read_weights(model.graph)
    g = _frozen(model)[0]
    g.may_be_flags = may_be_flags
    rewrite(g)
    return regions.substituted(whole, [_finish(g, {})]), g.flags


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
    for node in graph.all_nodes():
        for value in operands(node):
            if value.const_value is not None and not value.is_initializer():
                graph.register_initializer(value)
    graph.name = "main"
    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    if any(node.domain == MICROSOFT for node in graph.all_nodes()):
        graph.opset_imports[MICROSOFT] = 1
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="htpforge")
    # Exporters leave stack traces there, with their authors' paths.
    common.ClearMetadataAndDocStringPass()(model)
    model.metadata_props.update(metadata)
    return ir.to_proto(model)

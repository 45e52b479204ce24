"""An ONNX model to a static one, rewritten for HTP and checked against its source."""

from typing import TYPE_CHECKING

from htpforge import Context, Input, OptionError, stage
from htpforge.model.staged import external_data, model_outputs, save_model
from htpforge.schemas import load

if TYPE_CHECKING:
    import onnx

    from htpforge.graph.support import Blocker


def _unlowerable(model: "onnx.ModelProto") -> "list[Blocker]":
    from htpforge.qnn.lowering import unlowerable

    return unlowerable(model)


@stage(
    inputs={"model": Input("onnx", related=external_data)},
    outputs=model_outputs("model", "model", "static_onnx")
    | model_outputs("source", "source", "source_onnx", minor=True),
    options=load("stages/simplify"),
    packages=["numpy", "onnx", "onnx-ir", "onnxruntime"],
    predictable=True,
)
def simplify(context: Context) -> None:
    from htpforge.graph.simplify import with_reference
    from htpforge.model.metadata import SIMPLIFIED
    from htpforge.model.placement import cpu_lines, shortfall, where_it_runs
    from htpforge.model.regions import Placement
    from htpforge.sources.receipt import sha256_of

    options = {name: value for name, value in context.options.items() if name != "min_htp_share"}
    model, source = with_reference(context.inputs["model"], **options, unlowerable=_unlowerable)
    if placement := Placement.of(model):
        if text := shortfall(placement.entry(), context.options.get("min_htp_share", 0)):
            raise OptionError(
                "min_htp_share", text, "Export the model without those ops, or lower the limit."
            )
        print("On the CPU:", *cpu_lines(placement.entry()), sep="\n  ")
        context.note(where_it_runs(placement.entry()))
    save_model(context, "model", model)
    source.metadata_props.add(key=SIMPLIFIED, value=sha256_of(context.outputs["model"]))
    save_model(context, "source", source)
    print(f"{len(model.graph.node)} nodes")

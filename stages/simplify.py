"""An ONNX model to a static one, rewritten for HTP and checked against its source."""

from htpforge import Context, Input, stage
from htpforge.model.staged import external_data, model_outputs, save_model
from htpforge.schemas import load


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
    from htpforge.sources.receipt import sha256_of

    model, source = with_reference(context.inputs["model"], **context.options)
    save_model(context, "model", model)
    source.metadata_props.add(key=SIMPLIFIED, value=sha256_of(context.outputs["model"]))
    save_model(context, "source", source)
    print(f"{len(model.graph.node)} nodes")

"""An ONNX model to a static one, rewritten for HTP and checked against its source."""

from htpforge import Context, Input, stage
from htpforge.model.staged import external_data, model_outputs, save_model
from htpforge.schemas import load


@stage(
    inputs={"model": Input("onnx", related=external_data)},
    outputs=model_outputs("model", "model", "static_onnx"),
    options=load("stages/simplify"),
    packages=["numpy", "onnx", "onnx-ir", "onnxruntime"],
    predictable=True,
)
def simplify(context: Context) -> None:
    from htpforge.graph.simplify import simplify

    options = context.options
    model = simplify(context.inputs["model"], shapes=options["shapes"], outputs=options["outputs"])
    save_model(context, "model", model)
    print(f"{len(model.graph.node)} nodes")

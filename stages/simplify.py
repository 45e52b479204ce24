"""An ONNX model to a static one, rewritten for HTP and checked against its source."""

from pathlib import Path

from htpforge import Context, Input, Output, stage
from htpforge.schemas import load


def external_data(model: Path) -> list[Path]:
    from htpforge.model.io import external_files

    return external_files(model)


@stage(
    inputs={"model": Input("onnx", related=external_data)},
    outputs={"model": Output("model.onnx", "static_onnx")},
    options=load("stages/simplify"),
    packages=["numpy", "onnx", "onnx-ir", "onnxruntime"],
    predictable=True,
)
def simplify(context: Context) -> None:
    from htpforge.graph.simplify import simplify

    options = context.options
    model = simplify(context.inputs["model"], shapes=options["shapes"], outputs=options["outputs"])
    context.outputs["model"].write_bytes(model.SerializeToString(deterministic=True))
    print(f"{len(model.graph.node)} nodes")

"""Convert a Paddle inference model to ONNX, without Paddle."""

from htpforge import Context, Input, Output, stage
from htpforge.paddle.locate import related
from htpforge.schemas import load


@stage(
    inputs={"model": Input(related=related)},
    outputs={"model": Output("model.onnx", "onnx")},
    options=load("stages/paddle_to_onnx"),
    packages=["numpy", "onnx"],
    predictable=True,
)
def paddle_to_onnx(context: Context) -> None:
    from htpforge.paddle.convert import convert

    model = convert(context.inputs["model"], **context.options)
    context.outputs["model"].write_bytes(model.SerializeToString(deterministic=True))

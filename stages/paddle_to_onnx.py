"""Convert a Paddle inference model to ONNX, without Paddle."""

from htpforge import Context, Input, stage
from htpforge.model.staged import model_outputs, save_model
from htpforge.paddle.locate import related
from htpforge.schemas import load


@stage(
    inputs={"model": Input(related=related)},
    outputs=model_outputs("model", "model", "onnx"),
    options=load("stages/paddle_to_onnx"),
    packages=["numpy", "onnx"],
    predictable=True,
)
def paddle_to_onnx(context: Context) -> None:
    from htpforge.paddle.convert import convert

    save_model(context, "model", convert(context.inputs["model"], **context.options))

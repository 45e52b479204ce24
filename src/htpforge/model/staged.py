"""How a model travels between stages: as an ONNX file, and a data file that is empty below 2 GB."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from htpforge.api import Context, Options, Output

if TYPE_CHECKING:
    import onnx


def model_outputs(
    name: str, stem: str, type: str, *, minor: bool = False, when: Callable[[Options], bool] | None = None
) -> dict[str, Output]:
    data = f"{name}_data"
    return {
        name: Output(f"{stem}.onnx", type, refers_to=(data,), minor=minor, when=when),
        data: Output(f"{stem}.data", minor=True, when=when),
    }


def save_model(ctx: Context, name: str, model: "onnx.ModelProto") -> None:
    from htpforge.model.io import save

    ctx.outputs[f"{name}_data"].touch()
    save(model, ctx.outputs[name], ctx.outputs[f"{name}_data"])


def external_data(model: Path) -> list[Path]:
    from htpforge.model.io import external_files

    return external_files(model)

"""What a new pipeline must know of a model: its format, its inputs, and sizes for their free dimensions."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

from htpforge.errors import UserError, did_you_mean
from htpforge.paddle.locate import open_model
from htpforge.samples.inference_yml import parse

Shape = list[int]  # -1 is a free dimension.


@dataclass(frozen=True)
class Model:
    is_paddle: bool
    inputs: Mapping[str, Shape | None]  # None if even the rank is unknown.
    graph: Path | None = None  # None inside an archive.
    config_file: Path | None = None  # Likewise.
    config_text: bytes | None = None
    onnx: ModelProto | None = None  # None if it does not convert as it is.

    @property
    def quantized(self) -> bool:
        nodes = self.onnx.graph.node if self.onnx else ()
        constants = self.onnx.graph.initializer if self.onnx else ()
        return any(
            node.op_type.startswith(("QuantizeLinear", "QLinear", "MatMulNBits")) for node in nodes
        ) or any(tensor.data_type in (TensorProto.INT4, TensorProto.UINT4) for tensor in constants)

    @property
    def config(self) -> Any:
        """The inference.yml, as far as it can be read."""
        try:
            return parse(self.config_text or "")
        except UserError:
            return None


def read_model(path: Path) -> Model:
    if path.is_dir():
        endings = {file.suffix.lower() for file in path.iterdir()}
        is_onnx = ".onnx" in endings and ".pdiparams" not in endings
    else:
        is_onnx = path.suffix.lower() == ".onnx"
    return _read_onnx(path) if is_onnx else _read_paddle(path)


def _read_paddle(path: Path) -> Model:
    from htpforge.paddle.convert import convert, read_program

    with open_model(path) as files:
        inputs = {name: list(found.shape) for name, found in read_program(files.graph).inputs.items()}
        text = files.config.read_bytes() if files.config else None
    converted = None
    with contextlib.suppress(UserError):  # The build says why.
        converted = convert(path)
    graph, config = (files.graph, files.config) if files.graph.exists() else (None, None)
    return Model(True, inputs, graph, config, text, converted)


def _read_onnx(path: Path) -> Model:
    from htpforge.model.io import load

    graph = (model := load(path)).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {
        value.name: [dim.dim_value if dim.dim_value > 0 else -1 for dim in value.type.tensor_type.shape.dim]
        if value.type.tensor_type.HasField("shape")
        else None
        for value in graph.input
        if value.name not in constants
    }
    file = next(path.glob("[!.]*.[oO][nN][nN][xX]")) if path.is_dir() else path
    config = file.with_name("inference.yml")
    if config.is_file():
        return Model(False, inputs, file, config, config.read_bytes(), model)
    return Model(False, inputs, file, onnx=model)


def parse_shapes(words: Sequence[str], inputs: Sequence[str]) -> dict[str, Shape]:
    """The values of --shape."""
    shapes = {}
    for word in words:
        name, _, sizes = word.rpartition("=")
        if not re.fullmatch(r"\[?[0-9]+([x,] ?[0-9]+)*\]?", sizes) or (not name and len(inputs) != 1):
            raise UserError(
                f"--shape {word} cannot be read.", f"Write it like --shape {inputs[0]}=1x3x48x320."
            )
        shapes[name or inputs[0]] = [int(size) for size in re.findall(r"[0-9]+", sizes)]
    return shapes


def choose_shapes(model: Model, given: Mapping[str, Shape], sampled: Mapping[str, Shape]) -> dict[str, Shape]:
    """A fixed shape for each input: as given, else as an array sample has it, else as inference.yml says."""
    for name in sorted(given.keys() - model.inputs.keys()):
        fix = did_you_mean(name, model.inputs) or f"Its inputs are {', '.join(model.inputs)}."
        raise UserError(f"--shape: the model has no input {name}.", fix)
    chosen, lacking, config = {}, [], model.config
    for name, declared in model.inputs.items():
        if name in given and not _fits(declared, given[name]):
            raise UserError(
                f"--shape: {_spell(given[name])} does not fit {name}, which is {_spell(declared)}.",
                "Choose only the sizes marked ?.",
            )
        candidates = [given.get(name)]
        if name in sampled:
            candidates += [sampled[name], [1, *sampled[name]]]
        if declared is not None:
            batched = [1 if axis == 0 and size < 0 else size for axis, size in enumerate(declared)]
            candidates += [batched, *_configured(config, name, batched, len(model.inputs) == 1)]
        fitting = [shape for shape in candidates if shape is not None and _fits(declared, shape)]
        if fitting:
            chosen[name] = fitting[0]
        else:
            lacking.append(f"--shape {name}={_spell(declared and batched)}")
    if lacking:
        raise UserError(
            "HTP needs fixed shapes, and neither the model nor an inference.yml gives every size.",
            f"Add {' '.join(lacking)}, with a number for each ?.",
        )
    return chosen


def _spell(shape: Shape | None) -> str:
    return "?x..." if shape is None else "x".join("?" if size < 0 else str(size) for size in shape)


def _fits(declared: Shape | None, shape: Sequence[Any]) -> bool:
    if not all(type(size) is int and size > 0 for size in shape):
        return False
    return declared is None or (
        len(declared) == len(shape) and all(a in (-1, b) for a, b in zip(declared, shape, strict=True))
    )


def dig(value: Any, *keys: str | int) -> Any:
    """What lies at the keys, or None: nothing is sure about the form of an inference.yml."""
    for key in keys:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def _configured(config: Any, name: str, declared: Shape, is_alone: bool) -> Iterator[Shape]:
    """The size that the preprocessing ends at, else TensorRT's optimal shape, else a detector's long side."""
    steps: dict[str, Any] = {}
    for listed in (dig(config, "PreProcess", "transform_ops"), dig(config, "Preprocess")):
        for step in listed if isinstance(listed, list) else ():
            if isinstance(step, dict):
                steps |= {str(step["type"]): step} if "type" in step else step

    def image(size: Any, order: int = 1) -> Iterator[Shape]:
        sides = [size, size] if isinstance(size, int) else size
        if len(declared) == 4 and isinstance(sides, list):
            yield [declared[0], 3 if declared[1] < 0 else declared[1], *sides[-2:][::order]]

    for step in ("CropImage", "ResizeImage"):  # These give the width first.
        yield from image(dig(steps, step, "size"), order=-1)
    for step in ("RecResizeImg", "ClsResizeImg", "DetResizeForTest"):
        yield from image(dig(steps, step, "image_shape"))
    yield from image(dig(steps, "Resize", "target_size"))
    ranges = dig(config, "Hpi", "backend_configs", "paddle_infer", "trt_dynamic_shapes")
    if isinstance(ranges, dict) and len(ranges) == 1 and is_alone:  # PaddleX sometimes calls it otherwise.
        name = next(iter(ranges))
    optimal = dig(ranges, name, 1)
    if isinstance(optimal, list):
        yield declared[:1] + optimal[1:]
    for key in ("resize_long", "limit_side_len"):
        yield from image(dig(steps, "DetResizeForTest", key))

"""Small pictures and summaries of tensors, for showing a sample beside its results."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_PICTURE_SIZE = (320, 160)
_BOX_COLOR = (255, 0, 80)


def picture(
    values: np.ndarray,
    *,
    bgr: bool = False,
    scale_as: np.ndarray | None = None,
    boxes: Sequence[tuple[str, np.ndarray]] = (),
) -> str | None:
    """A PNG `data:` URL of the batch's first item, if the tensor has the shape of an image.

    Each of `boxes` is a caption, and corners in the tensor's pixels.
    """
    if values.ndim != 4 or not (values.shape[1] in (1, 3) or values.shape[3] in (1, 3)):
        return None
    pixels = values[0].transpose(1, 2, 0) if values.shape[1] in (1, 3) else values[0]
    if min(pixels.shape[:2]) < 4:
        return None
    extent = values if scale_as is None else scale_as
    low, high = float(extent.min()), float(extent.max())
    shades = np.nan_to_num((pixels.astype(np.float64) - low) / (high - low or 1))
    levels = np.rint(np.clip(shades, 0, 1) * 255).astype(np.uint8)[..., :: -1 if bgr else 1]
    image = Image.fromarray(levels.squeeze(2) if levels.shape[2] == 1 else levels)
    image.thumbnail((_PICTURE_SIZE[0],) * 2 if boxes else _PICTURE_SIZE)
    if boxes:
        draw = ImageDraw.Draw(image := image.convert("RGB"))
        for caption, corners in boxes:
            points = [(x, y) for x, y in (corners * image.width / pixels.shape[1]).tolist()]
            draw.line(points + points[:1], _BOX_COLOR)
            draw.text(points[0], caption, _BOX_COLOR)
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def summary(values: np.ndarray) -> str:
    """One line: the best classes of a vector, the winners along a sequence, or the first values."""
    squeezed = np.atleast_1d(values.squeeze())
    if values.dtype.kind == "f" and squeezed.ndim == 1 and squeezed.size > 1:
        return ", ".join(f"#{i}: {squeezed[i]:.3g}" for i in np.argsort(-squeezed, kind="stable")[:3])
    if values.dtype.kind == "f" and squeezed.ndim == 2 and squeezed.size:
        return "top-1: " + _first(squeezed.argmax(-1), 48, ".0f")
    return _first(squeezed.ravel(), 8, ".3g" if values.dtype.kind == "f" else ".0f")


def _first(values: np.ndarray, count: int, style: str) -> str:
    return " ".join(format(float(value), style) for value in values[:count]) + " ..." * (values.size > count)


def side_by_side(name: str, expected: np.ndarray, actual: np.ndarray) -> dict[str, str | None]:
    if shown := picture(expected):
        return {"name": name, "kind": "image", "float": shown, "binary": picture(actual, scale_as=expected)}
    return {"name": name, "kind": "text", "float": summary(expected), "binary": summary(actual)}

"""From an image file to a model's input."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import (  # noqa: F401 (without these plugins at hand, Pillow would load all that it has)
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from htpforge.errors import UserError
from htpforge.samples.inputs import ModelInput
from htpforge.samples.placement import Placement, Size, place

ENDINGS = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


@dataclass(frozen=True)
class Preprocess:
    """Every step, with no default left implied: value = (pixel * scale - mean) / std."""

    resize: str
    height: int
    width: int
    crop_fraction: float
    antialias: bool
    color: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad_value: float
    layout: str

    def record(self) -> dict[str, Any]:
        """What an app must do to give the model the same input."""
        steps = asdict(self) | {"mean": list(self.mean), "std": list(self.std)}
        if self.resize not in ("pad", "fit", "letterbox"):
            del steps["pad_value"]
        if self.resize != "crop":
            del steps["crop_fraction"]
        fixed = {"interpolation": "bilinear", "exif_rotation": "applied", "alpha": "blended onto white"}
        return steps | fixed | {"formula": "(pixel * scale - mean) / std, with pixels from 0 to 255"}


def resolve(options: Mapping[str, Any], wanted: ModelInput) -> Preprocess:
    """Complete the user's `preprocess` from the shape of the model's input."""
    layout = options.get("layout") or _guess_layout(wanted)
    if len(wanted.shape) not in (3, 4) or layout is None:
        raise _not_an_image(wanted)
    channels, height, width = (wanted.shape[i] for i in ((-3, -2, -1) if layout == "NCHW" else (-1, -3, -2)))
    color = options.get("color", "GRAY" if channels == 1 else "RGB").upper()
    if channels != (1 if color == "GRAY" else 3):
        raise UserError(
            f"preprocess: {color} in layout {layout} does not fit: {wanted}.", "Change `color` or `layout`."
        )

    def per_channel(key: str, default: float) -> tuple[float, ...]:
        values = np.atleast_1d(options.get(key, default))
        if len(values) not in (1, channels):
            raise UserError(
                f"preprocess: {key} has {len(values)} values, but the input has {channels} channels.",
                "Give one number, or one for each channel.",
            )
        return tuple(float(value) for value in np.broadcast_to(values, channels))

    scale = float(options.get("scale", 1 / 255 if wanted.dtype.kind == "f" else 1))
    mean = per_channel("mean", 0)
    if "scale" not in options and max(mean) > 255 * scale:
        raise UserError(
            f"preprocess: mean {max(mean):g} is for pixels from 0 to 255, but they are scaled to 0..1 first.",
            "Add `scale: 1`, or divide mean and std by 255.",
        )
    return Preprocess(
        resize=options.get("resize", "stretch"),
        height=height,
        width=width,
        crop_fraction=float(options.get("crop_fraction", 1)),
        antialias=options.get("antialias", True),
        color=color,
        scale=scale,
        mean=mean,
        std=per_channel("std", 1),
        pad_value=float(options.get("pad_value", 0)),
        layout=layout,
    )


def _guess_layout(wanted: ModelInput) -> str | None:
    if len(wanted.shape) < 3:
        return None
    first, last = wanted.shape[-3] in (1, 3), wanted.shape[-1] in (1, 3)
    return "NCHW" if first and (wanted.channel_first or not last) else "NHWC" if last else None


def _not_an_image(wanted: ModelInput) -> UserError:
    return UserError(
        f"The samples are images, but {wanted}, which is no grey or colour image.",
        "Give .npy files, or a Python function as `preprocess`.",
    )


def load_image(path: Path, source: str, steps: Preprocess, dtype: np.dtype) -> np.ndarray:
    """One image as the model takes it, without the batch axis."""
    image, mode = _decode(path, source), "L" if steps.color == "GRAY" else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    placed = _placement(image.size, steps, source)
    if steps.antialias:
        image = image.resize(placed.size, Image.Resampling.BILINEAR, placed.box)
    else:
        image = image.transform(placed.size, Image.Transform.EXTENT, placed.box, Image.Resampling.BILINEAR)
    planes = [np.asarray(plane) for plane in image.split()]
    left, top = placed.corner
    if steps.color == "BGR":
        planes.reverse()
    values = np.full((len(planes), steps.height, steps.width), steps.pad_value)
    for channel, pixels, mean, std in zip(values, planes, steps.mean, steps.std, strict=True):
        table = (np.arange(256) * steps.scale - mean) / std
        channel[top : top + image.height, left : left + image.width] = table.take(pixels)
    if dtype.kind != "f":
        values = np.rint(values).astype(np.int64)
    return values if steps.layout == "NCHW" else values.transpose(1, 2, 0)


def _decode(path: Path, source: str) -> Image.Image:
    """Upright, opaque and with 8 bits a channel."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as opened:
            image = _with_key_color_blended(opened, path)
            ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # Pillow's decoders raise errors of many kinds for damaged files.
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"{source}: this image cannot be read: {cause}.", "Replace or remove it.") from None
    if image.mode == "F" or (image.mode == "I" and (np.asarray(image) >> 16).any()):
        raise UserError(
            f"{source}: a 32-bit image has no fixed range.", "Save it with 8 or 16 bits, or as .npy."
        )
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _with_key_color_blended(image: ImageFile.ImageFile, path: Path) -> Image.Image:
    """Pillow does not apply the one transparent colour that a 16-bit PNG may name."""
    key, tile = image.info.get("transparency"), image.tile
    if key is None or not tile or tile[0][3] not in ("I;16B", "RGB;16B"):
        return image
    values = np.asarray(image)
    if image.mode == "RGB":  # It has the high bytes. Read in the other order, the file gives the low ones.
        with Image.open(path, formats=["PNG"]) as again:
            again.tile = [again.tile[0]._replace(args="RGB;16L")]
            values = values.astype(np.uint16) << 8 | np.asarray(again)
    clear = (np.atleast_3d(values) == key).all(axis=2)
    pixels = np.rint(values / 257).astype(np.uint8)
    pixels[clear] = 255
    blended = Image.fromarray(pixels)
    blended.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return blended


def _placement(size: Size, steps: Preprocess, source: str) -> Placement:
    if steps.resize == "none" and size != (steps.width, steps.height):
        raise UserError(
            f"{source}: it is {size[0]}x{size[1]}, but the model takes {steps.width}x{steps.height}.",
            "Set preprocess.resize to stretch, pad, fit or crop.",
        )
    return place(steps.resize, size, (steps.width, steps.height), steps.crop_fraction)


def size_of(path: Path) -> Size | None:
    """Upright, from the header alone. None if the file is no image."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_turned else image.size
    except Exception:
        return None

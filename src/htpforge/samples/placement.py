"""Where an image comes to lie in a model's input, for each way to resize it."""

from typing import NamedTuple

Size = tuple[int, int]  # width, height


class Placement(NamedTuple):
    """The part `box` of the image (left, top, right, bottom) is drawn at `size`, from `corner` on."""

    box: tuple[float, float, float, float]
    size: Size
    corner: Size


def place(resize: str, image: Size, frame: Size, crop_fraction: float = 1) -> Placement:
    width, height = frame
    box = (0.0, 0.0, float(image[0]), float(image[1]))
    if resize == "pad":  # As PaddleOCR treats a line of text: the full height, squeezed if too long.
        width = min(width, -(-image[0] * height // image[1]))
    elif resize in ("fit", "letterbox"):
        ratio = min(width / image[0], height / image[1])
        width, height = max(1, round(image[0] * ratio)), max(1, round(image[1] * ratio))
    elif resize == "crop":
        ratio = min(image[0] / width, image[1] / height) * crop_fraction
        left, top = max(0, (image[0] - width * ratio) / 2), max(0, (image[1] - height * ratio) / 2)
        box = (left, top, image[0] - left, image[1] - top)
    corner = ((frame[0] - width) // 2, (frame[1] - height) // 2) if resize == "letterbox" else (0, 0)
    return Placement(box, (width, height), corner)

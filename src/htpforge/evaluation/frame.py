"""Between the pixels of a model's input and those of the image that it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from htpforge.api import OptionError
from htpforge.model.arrays import Feed
from htpforge.samples.labels import Label
from htpforge.samples.placement import Placement, Size, place


@dataclass(frozen=True)
class Frame:
    size: Size  # Of the input.
    image_size: Size
    placed: Placement

    @classmethod
    def of(cls, size: Size, image_size: Size | None = None, resize: str = "none", crop: float = 1) -> "Frame":
        return cls(size, image_size or size, place(resize, image_size or size, size, crop))

    def to_image(self, points: np.ndarray) -> np.ndarray:
        start, end = np.reshape(self.placed.box, (2, 2))
        return (points - self.placed.corner) / self.placed.size * (end - start) + start

    def to_input(self, points: np.ndarray) -> np.ndarray:
        start, end = np.reshape(self.placed.box, (2, 2))
        return (points - start) / (end - start) * self.placed.size + self.placed.corner


def input_size(feed: Feed) -> Size:
    """Of the first input that has the shape of an image; (1, 1) if none has."""
    for values in feed.values():
        if values.ndim == 4:
            height, width = values.shape[2:] if values.shape[1] <= values.shape[3] else values.shape[1:3]
            return width, height
    return 1, 1


def frame_for(feed: Feed, label: Label | None, preprocess: Mapping[str, Any], resize: str | None) -> Frame:
    """Without a label, or without an image behind it, boxes stay in the input's pixels."""
    size = input_size(feed)
    if label is None or label.size is None or tuple(label.size) == size:
        return Frame.of(size)
    if not (resize := resize or preprocess.get("resize")):
        raise OptionError(
            "task",
            f"{label.place}: these boxes are for an image of {label.size[0]}x{label.size[1]}, and it is not "
            f"known how the samples were brought to {size[0]}x{size[1]}.",
            "Say so, as in `postprocess: {resize: stretch}`, or `fit` or `letterbox`.",
        )
    return Frame.of(size, (label.size[0], label.size[1]), resize, preprocess.get("crop_fraction", 1))

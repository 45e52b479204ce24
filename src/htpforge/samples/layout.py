"""Telling, from the data, that raw files were read in the wrong layout.

A raw file has no header. But neighbouring pixels of real data are alike, and much less so once scrambled.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from htpforge.errors import BuildWarning
from htpforge.samples.inputs import ModelInput
from htpforge.samples.store import Split

_SAMPLES = 8
_SMOOTHER = 0.8  # Noise gives about 1, and images in the wrong layout 0.6 or less.
_LEAST_VALUES = 256
_MOST_CHANNELS = 4  # An input that no convolution marks is taken for an image if its last axis is so short.


def _roughness(planes: np.ndarray) -> float:
    """Of [batch, channels, ...]."""
    axes = [axis for axis in range(2, planes.ndim) if planes.shape[axis] > 1]
    return sum(float(np.abs(np.diff(planes, axis=axis)).mean()) for axis in axes)


def _both_readings(values: np.ndarray, wanted: ModelInput, layout: str) -> tuple[np.ndarray, np.ndarray]:
    """As it was read, and as the other layout would give it; both channel-first."""
    if not wanted.channel_first:
        planes = np.moveaxis(values, -1, 1)
        return planes, values.reshape(planes.shape)
    if layout == "channel_last":
        return values, np.moveaxis(values, 1, -1).reshape(values.shape)
    return values, np.moveaxis(values.reshape(np.moveaxis(values, 1, -1).shape), -1, 1)


def warn_of_other_layout(inputs: Sequence[ModelInput], samples: Split, layout: str) -> None:
    feeds = list(samples.spread(_SAMPLES))
    for wanted in inputs:
        is_image = len(wanted.shape) == 4 and wanted.shape[-1] <= _MOST_CHANNELS
        if len(wanted.shape) < 3 or not (wanted.channel_first or is_image):
            continue
        readings = [_both_readings(feed[wanted.name].astype(np.float32), wanted, layout) for feed in feeds]
        read, other = (sum(map(_roughness, each)) for each in zip(*readings, strict=True))
        if other < _SMOOTHER * read and len(feeds) * readings[0][0].size >= _LEAST_VALUES:
            is_last = layout == "channel_last" or not wanted.channel_first
            fix = f"set `raw_layout: {'source' if is_last else 'channel_last'}`"
            text = (
                f"The raw files of input {wanted.name!r} look channel-{'first' if is_last else 'last'}, "
                f"but were read with raw_layout: {layout}. If so, they are scrambled: "
                f"{fix if wanted.channel_first else 'save them channel-last, as the model takes them'}."
            )
            warnings.warn(text, BuildWarning, stacklevel=2)

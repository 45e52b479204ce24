"""The inputs of the op cases. A case asks for one by naming an argument after it."""

import inspect

import numpy as np

_random = np.random.default_rng(0)


def _floats(*shape, low=-3, high=3):
    return _random.uniform(low, high, shape).astype(np.float32)


# Each is (array, the axes that the exported model leaves dynamic).
INPUTS = {
    "x": (_floats(2, 4, 7, 10), (0, 2, 3)),
    "y": (_floats(2, 4, 7, 10), (0, 2, 3)),
    "fixed": (_floats(2, 4, 6, 8), ()),
    "last": (_floats(2, 7, 10, 4), (0, 1, 2)),
    "volume": (_floats(2, 3, 4, 5, 6), (0, 2, 3)),
    "positive": (_floats(3, 5, low=0.1, high=0.9), (0,)),
    "a": (_floats(3, 5), (0,)),
    "b": (_floats(3, 5), (0,)),
    "row": (_floats(5), ()),
    "sequence": (_floats(3, 6, 4), (0, 1)),
    "scalar": (np.array(1.5, np.float32), ()),
    "halves": (np.arange(-7, 8, dtype=np.float32) / 2, (0,)),
    "i": (_random.integers(-9, 10, (3, 5)), (0,)),
    "j": (_random.choice([-4, -3, 2, 5], (3, 5)), (0,)),
    "mask": (_random.random((3, 5)) > 0.5, (0,)),
    "other_mask": (_random.random((3, 5)) > 0.5, (0,)),
    "index": (np.array([2, 0]), (0,)),
    "columns": (np.array([[4, 0], [1, 3], [2, 0]]), (0,)),
    "two": (np.array([2], np.int32), ()),
    "size": (np.array([9, 13], np.int32), ()),
    "amounts": (np.array([1, 2, 2, 0, 1, 1], np.int32), ()),
    "grid": (_floats(2, 5, 6, 2, low=-1.4, high=1.4), (0,)),
    "theta": (_floats(2, 2, 3), (0,)),
    "lengths": (np.array([6, 2, 4]), (0,)),
    "head": (_floats(2, 16, 3, 4), (0, 2, 3)),
    "image_size": (np.array([[96, 128], [200, 150]], np.int32), (0,)),
    "boxes": (np.cumsum(_floats(1, 40, 2, 2, low=2, high=12), 2).reshape(1, 40, 4), (1,)),
    "scores": (_floats(1, 3, 40, low=0, high=1), (2,)),
    "offsets": (_floats(2, 16, 5, 4), ()),
}


def feed_for(case):
    """The arrays that a case takes. Its first argument is what it builds the graph with."""
    return {name: INPUTS[name][0] for name in list(inspect.signature(case).parameters)[1:]}


def declared_shape(name):
    array, dynamic = INPUTS[name]
    return [-1 if axis in dynamic else size for axis, size in enumerate(array.shape)]

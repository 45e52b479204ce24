"""Quantizing a model of which only some regions run on HTP: each as a model of its own."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.model.metadata import RECIPE
from htpforge.model.regions import extract, pieces, substituted
from htpforge.quant.formats.equalized import read_factors, write_factors
from htpforge.runtime import cpu_session
from htpforge.samples.store import Split, write_samples


def with_samples(
    model: onnx.ModelProto, samples: Split | None
) -> Iterator[tuple[onnx.ModelProto, Split | None]]:
    """Each piece, with what reaches it in the float model. Those samples last until the next piece."""
    for piece in pieces(model):
        if piece is model or not samples:
            yield piece, samples
            continue
        with tempfile.TemporaryDirectory() as folder:
            names = [info.name for info in piece.graph.input]
            yield piece, write_samples(Path(folder), names, _reaching(model, names, samples), []).calibration


def _reaching(model: onnx.ModelProto, names: list[str], samples: Split) -> Iterator[tuple[str, Feed]]:
    inner = [name for name in names if name not in samples.input_names]
    before = extract(model, samples.input_names, inner)
    session = cpu_session(before) if inner else None
    for source, feed in zip(samples.sources, samples, strict=True):
        try:
            found = session.run(inner, {x.name: feed[x.name] for x in before.graph.input}) if session else []
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise UserError(f"{source}: the float model fails on it: {error}", "Mend or remove it.") from None
        yield source, feed | dict(zip(inner, found, strict=True))


def by_region(
    model: onnx.ModelProto,
    samples: Split | None,
    quantize: Callable[[onnx.ModelProto, Split | None], onnx.ModelProto],
) -> onnx.ModelProto:
    done = [quantize(*pair) for pair in with_samples(model, samples)]
    factors: Mapping[str, np.ndarray] = {k: v for each in done for k, v in read_factors(each).items()}
    recipes: dict[str, Any] = {
        e.key: e.value for each in done for e in each.metadata_props if e.key == RECIPE
    }
    whole = substituted(model, done)
    for key, value in recipes.items():
        whole.metadata_props.add(key=key, value=value)
    write_factors(whole, factors)
    return whole

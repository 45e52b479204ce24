"""Splitting samples into a calibration set and a held-out one, and writing both."""

import math
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from htpforge.api import OptionError
from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.parallel import in_order, thread_count
from htpforge.samples.inputs import ModelInput
from htpforge.samples.labels import Labeller, Labels, write_labels
from htpforge.samples.layout import warn_of_other_layout
from htpforge.samples.reader import Reader, Sample
from htpforge.samples.store import SampleSet, evenly_spaced, write_samples
from htpforge.sources.archives import unpacked

MOST_RANDOM_BYTES = 8 * 2**30


def collect(
    folder: Path,
    reader: Reader,
    data: Path | None,
    holdout: Path | None = None,
    *,
    limit: int | None = None,
    holdout_fraction: float = 0.25,
    random: int | None = None,
    labels: Sequence[Path] = (),
    labels_file: Path | None = None,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> SampleSet:
    """Read `data`, or make `random` samples, and write the samples folder and `labels_file`."""
    if labels and random:
        raise UserError("Random samples can have no `labels`.", "Remove that input, or give real `data`.")
    if (data is None) == (random is None):
        raise UserError(
            "It has both a `data` input and `random`." if data else "It has no samples to read.",
            "Add `inputs: {data: FOLDER}`. To try a build without real data, use `with: {random: 16}`.",
        )
    with ExitStack() as stack:
        sets: list[tuple[str, list[Sample]]] = []

        def find(path: Path) -> list[Sample]:
            samples = reader.find(stack.enter_context(unpacked(path)), shown_as=path)
            sets.append((path.name, samples))
            return [samples[index] for index in evenly_spaced(len(samples), limit)]

        found = find(data) if data else _random_samples(reader.inputs, random or 0)
        if holdout:
            calibration, held_out = found, find(holdout)
        elif len(found) == 1 and holdout_fraction:
            raise UserError(
                f"{data or 'random'}: one sample cannot both calibrate the model and test it.",
                "Add more samples, or a `holdout` input.",
            )
        else:
            calibration, held_out = split(found, holdout_fraction)

        matched = Labels()
        if labels:
            labeller = Labeller(labels, sets)
            matched = Labels(labeller.of(calibration), labeller.of(held_out), labeller.categories)
        if labels_file:
            write_labels(labels_file, matched)

        threads = 1  # A user's function may keep state, so it gets the files in turn.
        if not callable(reader.preprocess):
            # Each has a float32 sample in work, its result, and one more that waits.
            threads = thread_count(sum(3 * 4 * math.prod(wanted.shape) for wanted in reader.inputs))
            # The filters belong to the process, so the threads cannot each set and restore them.
            stack.enter_context(warnings.catch_warnings(action="ignore"))

        def load(samples: Sequence[Sample]) -> Generator[tuple[str, Feed], None, None]:
            loaded = in_order(lambda sample: (sample.name, sample.load()), samples, threads, slack=threads)
            for done, named in enumerate(loaded, 1):
                yield named
                progress("reading samples", done, len(samples))

        first = calibration[0].load()  # The reader settles on its preprocessing at the first file.
        if not callable(reader.preprocess):
            calibration[0] = replace(calibration[0], load=lambda: first)
        loaded = stack.enter_context(closing(load([*calibration, *held_out])))
        written = write_samples(
            folder,
            [wanted.name for wanted in reader.inputs],
            islice(loaded, len(calibration)),
            loaded,
            preprocess=reader.record,
            random=data is None,
        )
    if reader.has_read_raw:
        print(f"Raw files were read as {reader.raw_dtype}, with raw_layout: {reader.raw_layout}.")
        for split_ in filter(None, (written.calibration, written.holdout)):
            warn_of_other_layout(reader.inputs, split_, reader.raw_layout)
    return written


def split(samples: Sequence[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Hold out samples at even steps (every fourth, for 0.25): at least one, and never the first."""
    step = Fraction(fraction).limit_denominator(10_000)
    held = {i for i in range(1, len(samples)) if math.floor((i + 1) * step) > math.floor(i * step)}
    if fraction and not held:
        held = {len(samples) - 1}
    return [s for i, s in enumerate(samples) if i not in held], [samples[i] for i in sorted(held)]


def _random_samples(inputs: Sequence[ModelInput], count: int) -> list[Sample]:
    """Floats are uniform in [-1, 1). Integers are 0 or 1, which suits masks and any table's indices."""

    size = count * sum(wanted.dtype.itemsize * math.prod(wanted.shape) for wanted in inputs)
    if size > MOST_RANDOM_BYTES:
        raise OptionError(
            "random",
            f"{count} random samples take {size / 2**30:.1f} GiB. The limit is {MOST_RANDOM_BYTES >> 30}.",
            "Ask for fewer: they show only that the model compiles.",
        )

    def make(seed: int) -> Feed:
        generator = np.random.default_rng(seed)
        drawn = ((wanted, generator.uniform(-1, 1, wanted.shape)) for wanted in inputs)
        return {
            w.name: np.asarray(x if w.dtype.kind == "f" and not w.is_flags else x > 0, w.dtype)
            for w, x in drawn
        }

    return [Sample(f"random {seed}", partial(make, seed)) for seed in range(count)]

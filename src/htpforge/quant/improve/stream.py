"""Many samples taken through a net in step, with their tensors on disk so that memory stays flat."""

import tempfile
from collections.abc import Collection, Iterator
from typing import IO

import numpy as np

from htpforge.model.arrays import raw
from htpforge.model.static import StaticModel
from htpforge.quant.core.run import CpuSession
from htpforge.samples.store import Split


class Stream:
    """Holds, for every sample, the tensors that the rest of the net still needs."""

    def __init__(self, samples: Split) -> None:
        self._count = len(samples)
        self._held: dict[str, tuple[IO[bytes], np.dtype, tuple[int, ...]]] = {}
        for feed in samples:
            for name, values in feed.items():
                self._append(name, values)

    def advance(self, part: StaticModel) -> None:
        """Run a part whose inputs are held, and hold its outputs."""
        if part.outputs:
            run = CpuSession(part)
            for values in zip(*map(self.read, part.inputs), range(self._count), strict=True):
                for name, made in run(dict(zip(part.inputs, values, strict=False))).items():
                    self._append(name, made)

    def read(self, name: str) -> Iterator[np.ndarray]:
        file, dtype, shape = self._held[name]
        for number in range(self._count):
            values = np.empty(shape, dtype)
            file.seek(number * values.nbytes)
            file.readinto(values.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            yield values

    def keep_only(self, names: Collection[str]) -> None:
        for name in [name for name in self._held if name not in names]:
            self._held.pop(name)[0].close()

    def close(self) -> None:
        self.keep_only(())

    def _append(self, name: str, values: np.ndarray) -> None:
        if name not in self._held:
            self._held[name] = tempfile.TemporaryFile(), values.dtype, values.shape  # noqa: SIM115
        self._held[name][0].write(raw(values))

"""A model's safetensors files, read one tensor at a time."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (It gives numpy bfloat16.)
import numpy as np
from safetensors import SafetensorError, safe_open

from htpforge.errors import UserError, some
from htpforge.language.settings import read_json
from htpforge.sources.lfs import refuse_lfs_pointer

_AGAIN = "Download the model's folder again, whole."


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self._files, self._taken = folder, dict[str, Path](), set[str]()
        listed = read_json(folder / "model.safetensors.index.json", optional=True).get("weight_map")
        names = sorted({Path(str(name)).name for name in listed.values()}) if isinstance(listed, dict) else []
        for file in (folder / name for name in names or ["model.safetensors"]):
            if not file.is_file():
                raise UserError(
                    f"{file} does not exist. PyTorch's own files are pickles, and are not read.", _AGAIN
                )
            refuse_lfs_pointer(file)
            try:
                with safe_open(file, "numpy") as opened:
                    self._files |= dict.fromkeys(opened.keys(), file)
            except SafetensorError as error:
                raise UserError(f"{file} is truncated or damaged: {error}.", _AGAIN) from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> np.ndarray:
        """In float32."""
        if name not in self._files:
            raise UserError(f"{self.folder}: the weights lack {name}.", _AGAIN)
        self._taken.add(name)
        with safe_open(file := self._files[name], "numpy") as opened:
            if (kind := opened.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
                raise UserError(f"{file}: {name} is {kind}.", "Use the model's float weights.")
            values = opened.get_tensor(name).astype(np.float32)
        if values.shape != shape:
            raise UserError(
                f"{file}: {name} is {list(values.shape)}, but config.json implies {list(shape)}.", _AGAIN
            )
        if not np.isfinite(values).all():
            raise UserError(f"{file}: {name} holds NaN or infinity.", _AGAIN)
        return values

    def refuse_leftovers(self) -> None:
        """They would be a part of the model that was left out."""
        left = [name for name in self._files if name not in self._taken and not name.endswith(".inv_freq")]
        if left:
            raise UserError(
                f"{self.folder}: the weights hold {some(left)}, which the model in config.json lacks.",
                "Use a plain model of its family, with any adapter merged in.",
            )

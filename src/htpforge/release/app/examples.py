"""The files that are copied into a bundle as they are. No code imports them, so the key has to name them."""

from pathlib import Path

_HERE = Path(__file__).parent
EXAMPLES = [
    *(_HERE / name for name in ("run.py", "read_text.py", "check.c", "Check.kt")),
    _HERE.parents[1] / "runners/device/qnn_loader.h",
]

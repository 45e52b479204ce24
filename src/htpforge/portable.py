"""Options as the manifest and the lock record them: the same wherever the repo and the SDK lie."""

import posixpath
from collections.abc import Mapping
from typing import Any


def portable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Path options are cut short already. A tensor's name may start with a slash too, and stays."""

    def is_outside(name: str, value: Any) -> bool:
        is_path = isinstance(value, str) and name != "run" and (name == "sdk" or ".py:" in value)
        return is_path and value.startswith(("/", "~", "../"))

    return {
        name: posixpath.basename(value.rstrip("/")) if is_outside(name, value) else value
        for name, value in options.items()
    }

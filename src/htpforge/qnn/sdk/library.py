"""Where the QNN libraries are, and which release they belong to."""

import importlib.util
import os
import platform
import re
import sys
from pathlib import Path

from htpforge.errors import UserError

WHEEL = "onnxruntime-qnn"
WHEEL_OF_RELEASE = {(2, 47): "2.3.0", (2, 49): "2.5.0", (2, 51): "2.7.0"}
REQUIRED = ("libQnnHtp.so", "libQnnSystem.so")
_OPTIONAL = ("libHtpPrepare.so", "libonnxruntime_providers_qnn.so")
_SDK_FOLDERS = (".", "lib/x86_64-linux-clang", "onnxruntime_qnn")


def find_libraries(sdk: str | Path | None = None) -> Path:
    """The folder that holds libQnnHtp.so: the installed wheel's, or the one in `sdk`."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise UserError(
            f"The QNN compiler and emulator need Linux on x86-64; this host is {sys.platform} on "
            f"{platform.machine()}.",
            "Build in a linux/amd64 container, or in WSL.",
        )
    if sdk is not None:
        root = Path(os.path.expanduser(sdk)).absolute()
        for folder in (root / below for below in _SDK_FOLDERS):
            if not _missing(folder):
                return folder
        problem = f"holds no {' and '.join(REQUIRED)}" if root.is_dir() else "is not a folder"
        raise UserError(
            f"The SDK {sdk} {problem}.",
            "Name the QAIRT SDK's root (which has lib/x86_64-linux-clang), or the libraries' own folder.",
        )
    spec = importlib.util.find_spec("onnxruntime_qnn")
    if spec is None or spec.origin is None:
        raise UserError(
            f"The QNN libraries are missing: {WHEEL} is not installed.", f"Run `pip install {WHEEL}`."
        )
    folder = Path(spec.origin).parent
    if missing := _missing(folder):
        raise UserError(
            f"The QNN libraries are missing: {folder} has no {missing[0]}.",
            f"Run `pip install --force-reinstall --no-deps {WHEEL}`.",
        )
    return folder


def is_installed() -> bool:
    try:
        find_libraries()
    except UserError:
        return False
    return True


def library_tools(sdk: str | Path | None) -> dict[str, str | Path]:
    """What a named SDK adds to a stage's key: its libraries' bytes. The wheel counts through `packages`."""
    if sdk is None:
        return {}
    folder = find_libraries(sdk)
    return {name: folder / name for name in REQUIRED + _OPTIONAL if (folder / name).is_file()}


def release_of(build: str) -> str:
    """`2.51.0` for the build id `v2.51.0.260929181845`."""
    found = re.search(r"\d+\.\d+\.\d+", build)
    return found[0] if found else build


def numbers(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", release)[:3])


def how_to_get(release: str) -> str:
    """A sentence that tells the user where libraries of this release come from."""
    wheel = next((v for known, v in WHEEL_OF_RELEASE.items() if known == numbers(release)[:2]), None)
    install = f"Run `pip install {WHEEL}=={wheel}`, or set" if wheel else "Set"
    return f"{install} `sdk` to the folder of a QAIRT {release} SDK."


def _missing(folder: Path) -> list[str]:
    return [name for name in REQUIRED if not (folder / name).is_file()]

"""What a device is, and which of Qualcomm's libraries it needs. Planning imports this."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htpforge.api import OptionError
from htpforge.errors import UserError
from htpforge.qnn.sdk import library
from htpforge.qnn.socs import Soc, reported_soc
from htpforge.runners.device import program
from htpforge.runners.device.shell import Shell

_QUESTIONS = {
    "machine": "uname -m",
    "android": "getprop ro.build.version.sdk",
    "chip": "getprop ro.soc.model || cat /sys/devices/soc0/machine",
    "system": "getprop ro.build.fingerprint; uname -rv",
    "serial": "getprop ro.serialno || cat /etc/machine-id || uname -n",
}
_FOLDERS = {
    "android": (".", "jni/arm64-v8a", "lib/aarch64-android"),
    "aarch64": (".", "onnxruntime_qnn", "lib/aarch64-oe-linux-gcc*", "lib/aarch64-ubuntu-gcc*"),
    "x86_64": (".", "onnxruntime_qnn", "lib/x86_64-linux-clang"),
}
_ELF_MACHINES = {"android": 183, "aarch64": 183, "x86_64": 62}
GET_RUNTIME = (
    "Give `runtime` (--runtime) a folder with Qualcomm's libraries: "
    "the unzipped com.qualcomm.qti:qnn-runtime "
    "for Android, the unzipped aarch64 onnxruntime-qnn wheel for Linux, or a QAIRT SDK."
)


@dataclass(frozen=True)
class Identity:
    system: str  # one of program.TARGETS
    chip: str  # as it calls itself; may be empty
    digest: str  # of all that it answered

    @classmethod
    def of(cls, shell: Shell) -> "Identity":
        script = "; ".join(
            f'echo; echo "{key}=$( ({each}) 2>/dev/null | tr "\\n" " ")"' for key, each in _QUESTIONS.items()
        )
        lines = (line.partition("=") for line in shell.run(script)[1].splitlines())
        found = dict.fromkeys(_QUESTIONS, "") | {
            key: value.strip() for key, _, value in lines if key in _QUESTIONS
        }
        if found["machine"] not in ("aarch64", "x86_64") or (
            found["android"] and found["machine"] != "aarch64"
        ):
            raise UserError(
                f"{shell.url} is {found['machine']!r}{' Android' * bool(found['android'])}, "
                "where HTP cannot run.",
                "Use 64-bit ARM Android or Linux. x86-64 Linux runs the emulator.",
            )
        digest = hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:16]
        return cls("android" if found["android"] else found["machine"], found["chip"], digest)

    @property
    def is_emulator(self) -> bool:
        return self.system == "x86_64"

    @property
    def soc(self) -> Soc | None:
        return reported_soc(self.chip)

    def __str__(self) -> str:
        kind = "the emulator" if self.is_emulator else self.system
        return f"{self.chip} ({kind})" if self.chip else kind


def runtime_files(runtime: str | Path | None, system: str) -> dict[str, Path]:
    """By name, for all architectures. Without `runtime` there are none, but for the emulator's own."""
    if runtime is None and system != "x86_64":
        return {}
    root = Path(os.path.expanduser(runtime)) if runtime else library.find_libraries()
    for folder in (
        found
        for pattern in _FOLDERS[system]
        for found in ([root] if pattern == "." else sorted(root.glob(pattern))[::-1])
    ):
        if all((folder / name).is_file() for name in library.REQUIRED) and _is_for(
            folder / library.REQUIRED[0], system
        ):
            files = [folder / name for name in library.REQUIRED]
            files += [
                *folder.glob("libQnnHtpV*S*.so"),
                *root.glob("lib/hexagon-v*/unsigned/libQnnHtpV*Skel.so"),
            ]
            files += [*folder.glob("libc++*"), *folder.absolute().parent.glob("onnxruntime_qnn.libs/*")]
            return {file.name: file for file in sorted(files)}
    raise UserError(f"{runtime} holds no {' and '.join(library.REQUIRED)} for {system}.", GET_RUNTIME)


def _is_for(file: Path, system: str) -> bool:
    with file.open("rb") as opened:
        return opened.read(20)[18:] == _ELF_MACHINES[system].to_bytes(2, "little")


def for_architecture(files: Mapping[str, Path], arch: str, runtime: object) -> dict[str, Path]:
    """The stub and the skeleton of one architecture, with what all share."""
    own = [f"libQnnHtp{arch.upper()}{kind}.so" for kind in ("Stub", "Skel")]
    for name in own:
        if name not in files:
            kind = "skeleton" if "Skel" in name else "stub"
            raise UserError(f"{runtime} has no {name}, the {kind} library for HTP {arch}.", GET_RUNTIME)
    return {name: file for name, file in files.items() if name in own or not re.match("libQnnHtpV", name)}


def check_device(options: Mapping[str, Any]) -> None:
    """When the plan is made."""
    if "runtime" in options and "device" not in options:
        raise OptionError("runtime", "runtime has no device to go to.", "Add `device`, or remove `runtime`.")
    try:
        Shell.of(options["device"]) if "device" in options else None
    except UserError as error:
        raise OptionError("device", error.message, error.fix) from None


def device_tools(options: Mapping[str, Any]) -> dict[str, str | Path]:
    """What a device adds to a stage's key."""
    if "device" not in options:
        return {}
    try:
        program.require_compiler()
        found = Identity.of(Shell.of(options["device"]))
        files = runtime_files(options["runtime"], found.system) if "runtime" in options else {}
    except UserError as error:
        raise OptionError("device", error.message, error.fix) from None
    named = {f"device {file.name}": file for file in (*program.SOURCES, *files.values())}
    return {"device": f"{found} {found.digest}", **named}

"""The Runner for a binary."""

from pathlib import Path

from htpforge.qnn.compile.context import Info
from htpforge.runners.base import Runner
from htpforge.runners.device.runner import Device
from htpforge.runners.emulator import Emulator
from htpforge.runners.whole import Whole


def open_runner(
    binary: Path,
    info: Info,
    *,
    sdk: str | Path | None = None,
    device: str | None = None,
    runtime: str | None = None,
) -> Runner:
    """It runs the entries of `models_in(info)`."""

    def open_graphs(described: Info) -> Runner:
        return Device(binary, described, device, runtime) if device else Emulator(binary, described, sdk=sdk)

    return Whole(binary.parent, info, open_graphs) if info.get("placement") else open_graphs(info)

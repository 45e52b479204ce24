"""What a build prints: progress bars on a terminal, plain lines elsewhere, and a closing summary."""

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

from htpforge.api import NOTE
from htpforge.errors import some
from htpforge.pipeline.model import ARTIFACTS, Task

if TYPE_CHECKING:
    from htpforge.engine.bars import Bars

_TAIL_LINES = 20
_BRIEF_TAIL_LINES = 5
_SUMMARY_ROWS = 40
_QUIET_SECONDS = 30  # Without a terminal, a long stage shows its progress this often.


class Result(NamedTuple):
    status: str  # ran, restored, up-to-date, failed or blocked.
    reason: str
    seconds: float
    warnings: Sequence[str] = ()


def _tail(log: Path, count: int) -> list[str]:
    try:
        with open(log, "rb") as file:
            file.seek(max(log.stat().st_size - 16384, 0))
            return [
                line[:500] for line in file.read().decode(errors="replace").rstrip().splitlines()[-count:]
            ]
    except OSError:
        return []


class Display:
    """`out` is None when another doit reporter has stdout. Errors go to stderr in any case."""

    def __init__(self, out: TextIO | None, shown: Callable[[Path], str], *, show_logs: bool = False) -> None:
        self.out = out
        self.shown = shown
        self.show_logs = show_logs
        self.total = 0
        self.withdrawn: list[str] = []
        self.elsewhere: dict[str, str] = {}  # By task: what to show if its outputs are not in artifacts/.
        self._finished = 0
        self._bars: Bars | None = None
        self._notes: dict[str, str] = {}
        self._last_line: dict[str, float] = {}
        self._lock = threading.RLock()
        plain = os.environ.get("CI") or os.environ.get("TERM") == "dumb"
        self._is_terminal = out is not None and out.isatty() and not plain

    def _print(self, text: str, stream: TextIO | None, style: str = "") -> None:
        with self._lock, contextlib.suppress(OSError):  # A closed pipe or a full disk must not stop a build.
            if self._bars and stream is not None and stream.isatty():
                self._bars.print(text, style)
            elif stream is not None:
                encoding = stream.encoding or "utf-8"
                try:
                    stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
                    stream.flush()
                except BrokenPipeError:  # Or Python would trip over it again as it exits.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    def _live(self) -> "Bars | None":
        with self._lock:
            if self._is_terminal and self.out and not self._bars:
                from htpforge.engine.bars import Bars

                self._bars = Bars(self.out, self.total, self._finished)
            return self._bars

    def warn(self, text: str) -> None:
        self._print(text, sys.stderr, "yellow")

    def waiting(self, name: str) -> None:
        self._print(f"waiting   {name}: the same work is under way", self.out, "dim")

    def started(self, name: str, reason: str) -> None:
        self._last_line[name] = time.monotonic()
        if bars := self._live():
            bars.update(name, reason, 0, 0)
        else:
            self._print(f"running   {name}: {reason}", self.out)

    def progress_of(self, name: str) -> Callable[[str, int, int], None]:
        def progress(label: str, done: int, total: int) -> None:
            if bars := self._live():
                bars.update(name, label, done, total)
            elif time.monotonic() - self._last_line.setdefault(name, time.monotonic()) > _QUIET_SECONDS:
                self._last_line[name] = time.monotonic()
                self._print(f"running   {name}: {label} {done}/{total}", self.out)

        return progress

    def _count(self, name: str) -> None:
        with self._lock:
            self._finished += 1
            if self._bars:
                self._bars.finish(name, self._finished)

    def finished(self, name: str, result: Result, log: Path | None) -> None:
        self._count(name)
        if result.status == "restored":
            self._print(f"restored  {name}: {result.reason}", self.out, "cyan")
        elif log:
            why = f": {result.reason}" if self._bars else ""
            notes = [line.partition(NOTE)[2] for line in _tail(log, 1000) if NOTE in line]
            self._notes[name] = note = f"  ({notes[-1]})" if notes else ""
            self._print(f"ran       {name} in {result.seconds:.1f} s{why}{note}", self.out, "green")
            if self.show_logs:
                with contextlib.suppress(OSError), open(log, encoding="utf-8", errors="replace") as lines:
                    for line in lines:
                        self._print(f"  | {line.rstrip()}", self.out)

    def failed(self, name: str, message: str, log: Path | None, *, brief: bool) -> None:
        self._count(name)
        with self._lock:
            self._print(f"failed    {name}", self.out, "red")
            if log and (lines := _tail(log, _BRIEF_TAIL_LINES if brief else _TAIL_LINES)):
                text = "\n".join([f"The end of {self.shown(log)}:", *(f"  | {line}" for line in lines)])
                self._print(text, sys.stderr)
            self._print(message, sys.stderr, "bold red")

    def summary(self, results: list[tuple[Task, Result]], seconds: float) -> None:
        with self._lock:
            self._is_terminal = False
            if self._bars:
                self._bars.stop()
                self._bars = None
        rows = [(task, r) for task, r in results if r.status in ("ran", "restored", "failed")]
        if len(rows) > _SUMMARY_ROWS:
            rows = [row for row in rows if row[1].status == "failed"] + rows[-1:] * (
                rows[-1][1].status != "failed"
            )
        lines = [""] if rows else []
        width = max((len(task.name) for task, _ in rows), default=0)
        for task, result in rows:
            files = list(task.outputs.values()) if result.status != "failed" else []
            where = f"{task.folder}/{files[0] if len(files) == 1 else ''}" if files else ""
            where = self.elsewhere.get(task.name, where) + self._notes.get(task.name, "")
            lines.append(
                f"{task.name:<{width}}  {result.status:<8} {result.seconds:6.1f} s  {where}".rstrip()
            )
        if self.withdrawn:
            lines.append(f"Removed, as no longer current: {some(self.withdrawn, 5)}.")
        warned: dict[str, list[str]] = {}
        for task, result in results:
            for text in result.warnings:
                warned.setdefault(text, []).append(task.name)
        for text, names in warned.items():
            self.warn(f"warning: {some(names)}: {text}")
        counts = Counter(result.status for _, result in results)
        order = ("ran", "restored", "up-to-date", "failed", "blocked")
        tally = ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
        lines.append(f"{tally} in {seconds:.1f} s. See {ARTIFACTS}/.")
        self._print("\n".join(lines), self.out)
        self.out = None  # After an interrupt, other threads may still be winding down.

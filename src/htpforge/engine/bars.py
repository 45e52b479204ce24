"""Progress bars: one for the build, and one for each running task."""

from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column


class Bars:
    def __init__(self, out: TextIO, total: int, finished: int) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=Console(file=out),
            expand=True,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=5,
        )
        self._total = total
        self._all = self._progress.add_task(
            "all", total=total, completed=finished, note=f"{finished}/{total}"
        )
        self._rows: dict[str, TaskID] = {}
        self._progress.start()

    def print(self, text: str, style: str) -> None:
        self._progress.console.print(
            text, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def update(self, name: str, label: str, done: int, total: int) -> None:
        note = f"{label} {done}/{total}" if total else label
        if name not in self._rows:
            self._rows[name] = self._progress.add_task(name, total=None, note=note)
        # A bar that reaches its total stops its clock, but the task goes on.
        self._progress.update(
            self._rows[name], completed=done, total=total + 0.01 if total else None, note=note
        )

    def finish(self, name: str, finished: int) -> None:
        if name in self._rows:
            self._progress.remove_task(self._rows.pop(name))
        self._progress.update(self._all, completed=finished, note=f"{finished}/{self._total}")

    def stop(self) -> None:
        self._progress.stop()

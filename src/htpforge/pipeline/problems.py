"""Collects what is wrong with pipeline.yaml, to report it all at once."""

from htpforge.errors import UserError
from htpforge.pipeline.model import PIPELINE

Place = tuple[str | int, ...]
"""The keys and indices that lead to a value in the file."""

MAX_SHOWN = 50
MAX_EXPANDED = 2_000_000


class Problems:
    def __init__(self) -> None:
        self.lines: dict[Place, int] = {(): 1}
        self._found: dict[tuple[int, str], None] = {}
        self.count = 0  # Repeats included, so that a caller can tell whether a step added any.
        self._expanded = 0

    def expand(self, place: Place, values: int) -> None:
        """Count values that go into the plan, and stop at once if there are too many."""
        self._expanded += values
        if self._expanded > MAX_EXPANDED:
            message = f"over all its tasks, the pipeline expands past the limit of {MAX_EXPANDED:,} values."
            self.add(place, message, "Put large data in a file, and give it as an input.")
            raise self.error()

    def add(self, place: Place, message: str, fix: str = "") -> None:
        """Note a problem. One that every variant of a stage has is reported once."""
        if len(place) > 1 and place[0] == "stages":
            message = f"{place[1]}: {message}"
        while place not in self.lines:
            place = place[:-1]
        self.add_at(self.lines[place], message, fix)

    def add_at(self, line: int, message: str, fix: str = "") -> None:
        self._found[line, f"{message}\n{fix}".rstrip()] = None
        self.count += 1

    def error(self) -> UserError:
        found = sorted(self._found, key=lambda problem: problem[0])
        texts = [f"{PIPELINE}:{line}: {text}" for line, text in found[:MAX_SHOWN]]
        if len(found) > MAX_SHOWN:
            texts.append(f"... and {len(found) - MAX_SHOWN} more.")
        return UserError("\n".join(texts))

    def raise_any(self) -> None:
        if self._found:
            raise self.error()

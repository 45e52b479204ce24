"""What is said to the user: an error that has no traceback, and a warning."""

from collections.abc import Iterable, Sequence


class UserError(Exception):
    """A problem that the user can mend. The message names the file, the place and the cause."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}" if self.fix else self.message


class BuildWarning(UserWarning):
    """Issued inside a stage, it is kept with the task's result. It must hold no time and no absolute path."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or "" if none is close."""
    import difflib

    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[close[0]]}?" if close else ""


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

"""The one kind of error that is shown without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """A problem that the user can mend. The message names the file, the place and the cause."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}" if self.fix else self.message


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or "" if none is close."""
    import difflib

    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[close[0]]}?" if close else ""

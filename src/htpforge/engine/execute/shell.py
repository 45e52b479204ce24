"""Turns a command's pieces into shell text in which every substitution is one word, and never code."""

import shlex
from collections.abc import Iterable


def _follow(text: str, open_quotes: list[str], first: bool) -> None:
    """Keep track of which quotes and `$(` are open after this text."""
    escaped = comment = False
    for index, char in enumerate(text):
        inside = open_quotes[-1] if open_quotes else "("
        before = text[index - 1 : index]
        if comment:
            comment = char != "\n"
        elif escaped:
            escaped = False
        elif inside == "'":
            if char == "'":
                open_quotes.pop()
        elif char == "\\":
            escaped = True
        elif inside == '"':
            if char == '"':
                open_quotes.pop()
            elif char == "(" and before == "$":
                open_quotes.append("(")
        elif char in "'\"(":
            open_quotes.append(char)
        elif char == ")" and open_quotes:
            open_quotes.pop()
        elif char == "#":
            comment = before.isspace() or (index == 0 and first)


def render(pieces: Iterable[str | list[str]]) -> str:
    """Join shell text and lists of words.

    A word with special characters goes into a shell variable, which the shell never parses again. So it is
    safe even inside quotes that the user wrote around the substitution.
    """
    assignments: list[str] = []
    parts: list[str] = []
    open_quotes: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            _follow(piece, open_quotes, first=not parts)
            parts.append(piece)
            continue
        inside = open_quotes[-1] if open_quotes else "("
        words = []
        for word in piece:
            if shlex.quote(word) == word and "=" not in word:
                words.append(word)
                continue
            variable = f"_htpforge_{len(assignments)}"
            assignments.append(f"{variable}={shlex.quote(word)}; ")
            words.append({"(": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}[inside] % variable)
        parts.append(" ".join(words))
    return "".join(assignments + parts)

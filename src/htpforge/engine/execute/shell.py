"""Turns a command's pieces into shell text in which every substitution is one word, and never code.

A word with special characters goes into a shell variable, which the shell never parses again. How that
variable is written depends on where it stands, so the text is followed as the shell will read it.
"""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from htpforge.errors import UserError

_MARK = "\0"  # Where a substitution stands. No command can hold one.
_CODE, _BACKTICKS, _CASE, _ARITHMETIC, _DOCUMENT = "(", "`", "case", "((", "<<"
_FORMS = {"'": "'\"${%s}\"'", '"': "${%s}", _DOCUMENT: "${%s}"}
_HERE = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()`])+)""")
_KEYWORD = re.compile(r"case(?=\s+\S.*?\sin\s)|esac\b", re.DOTALL)


@dataclass(frozen=True)
class _Document:
    end: str
    is_literal: bool
    drops_tabs: bool


class _Renderer:
    def __init__(self, values: Iterable[list[str]]) -> None:
        self.values = iter(values)
        self.assignments: list[str] = []

    def _words(self, inside: list[str], backslash: bool) -> str:
        words = []
        for word in next(self.values):
            if shlex.quote(word) == word and "=" not in word and _DOCUMENT not in inside:
                words.append(word)
                continue
            if _ARITHMETIC in inside and not re.fullmatch(r"[\w.+-]+", word):
                raise UserError(f"{word!r} is substituted in $((...)), but is no number.", "Give a number.")
            if backslash and not words:
                raise UserError(f"{word!r} is substituted after a backslash.", "Remove that, or double it.")
            if "\\`" in inside:
                raise UserError("a substitution follows an escaped quote inside backticks.", "Use $(...).")
            variable = f"_htpforge_{len(self.assignments)}"
            self.assignments.append(f"{variable}={shlex.quote(word)}; ")
            words.append(("${%s}" if _ARITHMETIC in inside else _FORMS.get(inside[-1], '"${%s}"')) % variable)
        return "\\" * backslash + " ".join(words)

    def _document(self, text: str, at: int, document: _Document) -> tuple[str, int]:
        """The here-document that starts there, with its last line, and where the text goes on."""
        tabs = "\t*" * document.drops_tabs
        last = re.compile(f"^{tabs}{re.escape(document.end)}$\n?", re.MULTILINE)
        end = last.search(text, at)
        body, tail = (text[at : end.start()], end[0]) if end else (text[at:], "")
        if not document.is_literal:
            return self.follow(body, _DOCUMENT) + tail, at + len(body) + len(tail)
        first, *rest = body.split(_MARK)
        filled = first
        for part in rest:
            value = " ".join(next(self.values))
            if document.drops_tabs and "\n\t" in f"\n{value}":
                raise UserError("<<- would drop the tabs of a substituted value.", "Use <<.")
            filled += value + part
        if last.search(filled):
            raise UserError(
                f"a substituted value would end the here-document, at {document.end}.",
                "Pick another last line.",
            )
        return filled + tail, at + len(body) + len(tail)

    def follow(self, text: str, start: str = _CODE) -> str:
        inside, waiting, parts, at = [start], list[_Document](), [], 0
        while at < len(text):
            char, top, size = text[at], inside[-1], 1
            is_code = top not in ("'", '"', _DOCUMENT)
            starts_word = at == 0 or text[at - 1] in " \t\n;&|()`"
            if char == _MARK or (top != "'" and text.startswith(f"\\{_MARK}", at)):
                parts.append(self._words(inside, char != _MARK))
                at += 1 + (char != _MARK)
                continue
            if top == "'":
                inside = inside[:-1] if char == "'" else inside
            elif char == "\\":
                size = 2
                if _BACKTICKS in inside and text[at + 1 : at + 2] in ('"', "`"):  # Shells differ on these.
                    inside.insert(inside.index(_BACKTICKS) + 1, "\\`")
            elif char == "`":
                inside = inside[: inside.index(_BACKTICKS)] if _BACKTICKS in inside else [*inside, _BACKTICKS]
            elif text.startswith("$(", at):
                size = 3 if text.startswith("$((", at) else 2
                inside += [_ARITHMETIC, _CODE] if size == 3 else [_CODE]
            elif char == top == '"':
                inside.pop()
            elif not is_code:
                pass
            elif char in "'\"(":
                inside.append(char)
            elif char == ")" and top in (_CODE, _ARITHMETIC) and len(inside) > 1:
                inside.pop()
            elif char == "#" and starts_word:
                comment = re.compile("[^\n`]*" if _BACKTICKS in inside else "[^\n]*").match(text, at)
                size = len(comment[0]) if comment else 1
                for _ in range(text.count(_MARK, at, at + size)):
                    next(self.values)
            elif starts_word and (keyword := _KEYWORD.match(text, at, at + 500)):
                inside = [*inside, _CASE] if keyword[0] == _CASE else inside[: -1 if top == _CASE else None]
            elif text.startswith("<<<", at):
                size = 3
            elif _ARITHMETIC not in inside and (here := _HERE.match(text, at)):
                if _MARK in here[2]:
                    raise UserError(
                        "a substitution cannot name a here-document's last line.", "Write it out."
                    )
                end, size = re.sub(r"""\\(.)|['"]""", r"\1", here[2]), len(here[0])
                waiting.append(_Document(end, end != here[2], bool(here[1])))
            parts.append(text[at : at + size].replace(_MARK, ""))
            at += size
            while char == "\n" and is_code and waiting:
                body, at = self._document(text, at, waiting.pop(0))
                parts.append(body)
        return "".join(parts)


def render(pieces: Iterable[str | list[str]]) -> str:
    """Join shell text and lists of words."""
    listed = list(pieces)
    if any(_MARK in "".join(piece) for piece in listed):
        raise UserError("the command holds a NUL character.", "Remove it.")
    renderer = _Renderer(piece for piece in listed if not isinstance(piece, str))
    text = renderer.follow("".join(piece if isinstance(piece, str) else _MARK for piece in listed))
    return "".join(renderer.assignments) + text

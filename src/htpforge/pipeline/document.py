"""Reads YAML into plain values, with the line of each.

It builds them from the parser's events, since PyYAML's own loader keeps no lines, lets a repeated key win
in silence, expands aliases without limit, and reads `1e-3` as text and `no` as false.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from htpforge.errors import UserError
from htpforge.pipeline.problems import Place, Problems

MAX_VALUES = 200_000
MAX_DEPTH = 40

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}|0x[0-9a-fA-F]{1,100}")
_REAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


class Integer(int):
    """A number that remembers its spelling, so that `007` stays `007` where text is wanted."""

    text: str


class Real(float):
    """As Integer, for `1.10`."""

    text: str


def as_text(value: Any) -> str:
    """A single value as it was written."""
    if isinstance(value, Integer | Real):
        return value.text
    return value if isinstance(value, str) else json.dumps(value)


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or event.tag == "tag:yaml.org,2002:str":
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number: Integer | Real
    if _INTEGER.fullmatch(text):
        number = Integer(text, 16 if "x" in text else 10)
    elif _REAL.fullmatch(text):
        number = Real(text)
    else:
        return text
    number.text = text
    return number


class _Builder:
    def __init__(self, events: Iterator[Any], problems: Problems) -> None:
        self.events = events
        self.problems = problems
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # The value, its size and its height.
        self.size = 0
        self.deepest = 0

    def refuse(self, event: Any, message: str, fix: str = "") -> UserError:
        self.problems.add_at(event.start_mark.line + 1, message, fix)
        return self.problems.error()

    def grow(self, event: Any, size: int, depth: int) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        if self.size > MAX_VALUES:
            message = f"with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values."
            raise self.refuse(event, message, "Use fewer nested aliases.")
        if depth > MAX_DEPTH:
            raise self.refuse(event, f"values are nested past the limit of {MAX_DEPTH} levels.")

    def value(self, event: Any, place: Place) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(event, f"the alias *{event.anchor} has no finished anchor before it.")
            value, size, height = self.anchors[event.anchor]
            self.grow(event, size, len(place) + height)
            return value
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", event.tag):
            raise self.refuse(
                event, f"the tag {event.tag} is not supported.", "Quote the value if it is text."
            )
        size, deepest = self.size, self.deepest
        self.deepest = 0
        self.grow(event, 1, len(place))
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
            self.grow(event, len(event.value) // 100, len(place))  # A long text costs as many values do.
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(place)
        else:
            value = self.mapping(place)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - size, self.deepest - len(place)
        self.deepest = max(self.deepest, deepest)
        return value

    def sequence(self, place: Place) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            self.problems.lines[*place, len(items)] = event.start_mark.line + 1
            items.append(self.value(event, (*place, len(items))))
        return items

    def mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self.refuse(
                    event, "a key must be plain text.", "Quote a value that starts with { or [."
                )
            key, line = event.value, event.start_mark.line + 1  # type: ignore[union-attr]
            if key == "<<" and not event.style:
                bases = self.value(next(self.events), (*place, key))
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self.refuse(event, "<< takes a map, or a list of maps.")
                    merged = base | merged
            elif key in own:
                first = self.problems.lines[*place, key]
                message = f"duplicate key {key}: it is already on line {first}."
                self.problems.add_at(line, message, "Remove or rename one of them.")
                self.value(next(self.events), (*place, key, line))
            else:
                self.problems.lines[*place, key] = line
                own[key] = self.value(next(self.events), (*place, key))
        return merged | own


def _syntax_error(error: yaml.MarkedYAMLError, text: str, problems: Problems) -> None:
    mark = error.problem_mark or error.context_mark
    row, column = (mark.line, mark.column) if mark else (0, 0)
    lines = text.splitlines()
    line = lines[row] if row < len(lines) else ""
    message = f"this is not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != row:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    fix = ""
    if "\t" in line:
        fix = "Indent with spaces, not tabs."
    elif "\N{NO-BREAK SPACE}" in text:
        fix = "The file holds no-break spaces, as text pasted from a web page does. Use plain spaces."
    elif line[max(column - 1, 0) : column + 1] == "${":
        fix = 'Inside [...] and {...}, put quotes around a substitution: "${matrix.soc}".'
    elif "mapping values" in message:
        fix = "Check the indentation, and quote a value that holds a colon and a space."
    start = max(column - 80, 0)
    excerpt = f"\n    {line[start : column + 40]}\n    {' ' * (column - start)}^" if line else ""
    problems.add_at(row + 1, f"{message}.{excerpt}", fix)


def parse(text: str, problems: Problems) -> Any:
    """The value of a YAML text. Lines and repeated keys go to `problems`; anything worse is raised."""
    events = yaml.parse(text, _PARSER)
    builder = _Builder(events, problems)
    value = None
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                found = builder.value(event, ())
                if value is not None and found is not None:
                    raise builder.refuse(event, "a second document starts here.", "Remove the --- above it.")
                value = found if value is None else value
    except yaml.MarkedYAMLError as error:
        _syntax_error(error, text, problems)
        raise problems.error() from None
    except yaml.YAMLError:
        control = re.search(r"[^\t\n\r -~\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else 1
        problems.add_at(line, "this line holds a control character.", "Remove it.")
        raise problems.error() from None
    return value


def read(data: bytes, problems: Problems) -> Any:
    """The value of a YAML file in UTF-8, -16 or -32."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        problems.add_at(
            data.count(b"\n", 0, error.start) + 1, "this is not UTF-8.", "Save the file as UTF-8."
        )
        raise problems.error() from None
    return parse(text, problems)

"""Reads a `run` command: its substitutions, and the programs and scripts that it starts."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from htpforge.errors import UserError
from htpforge.pipeline.model import Piece
from htpforge.pipeline.problems import Place, Problems
from htpforge.pipeline.template import look_up, size_of, split, word

_SEPARATORS = "();|&\n`"
# After these words comes another command.
_PREFIXES = {"!", "{", "if", "then", "elif", "else", "while", "until", "do", "time", "exec", "command"}
_WRAPPERS = {"env", "nice", "nohup", "timeout", "xargs", "stdbuf"}
_BUILT_IN = {"}", "[", "fi", "done", "for", "case", "esac", "cd", "echo", "printf", "test", "true", "false"}
_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|(ba|da|z)?sh|perl|ruby|node)|\.")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
_PATH = "\0"  # Stands for an input or an output, which the key covers in another way.


def parse_command(text: str, scope: Mapping[str, Any], place: Place, problems: Problems) -> list[Piece]:
    """`scope` maps each name under `inputs` and `outputs` to itself."""
    pieces: list[Piece] = []
    try:
        parts = split(text)
    except UserError as error:
        problems.add(place, error.message, error.fix)
        return pieces
    for part in parts:
        try:
            if isinstance(part, str):
                pieces.append(part)
            elif part[0] in ("inputs", "outputs"):
                pieces.append({part[0].removesuffix("s"): look_up(part, scope)})
            else:
                value = look_up(part, scope)
                pieces.append({"words": [word(v) for v in (value if isinstance(value, list) else [value])]})
        except UserError as error:
            problems.add(place, error.message, error.fix)
        else:
            problems.expand(place, size_of(pieces[-1]))
    return pieces


def _simple_commands(text: str) -> Iterator[list[str]]:
    text = re.sub(r"(?m)(^|[ \t])#[^\n'\"]*$|^[ \t]*#.*$", "", text.replace("\\\n", " "))
    text = re.sub(r"[\w+/=]{1000,}", "$", text)  # No program has such a name, and shlex is slow on it.
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_SEPARATORS + "<>")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words: list[str] = []
    try:
        for token in lexer:
            if token and not token.strip(_SEPARATORS):
                yield words
                words = []
            elif token and not token.strip("<>&"):
                next(lexer, None)  # A redirection, and its file.
            else:
                words.append(token)
                if "$(" in token:  # A command inside double quotes.
                    yield from _simple_commands(token.partition("$(")[2])
    except ValueError:
        pass  # An unpaired quote, as a here-document may hold.
    yield words


def started_by(pieces: list[Piece]) -> tuple[list[str], list[str]]:
    """The programs that a command names, and the scripts that it hands to an interpreter."""
    text = "".join(
        p if isinstance(p, str) else shlex.join(p["words"]) if "words" in p else _PATH for p in pieces
    )
    programs, scripts = [], []
    for words in _simple_commands(text):
        for index, name in enumerate(words):
            if (
                name in _PREFIXES
                or _ASSIGNMENT.fullmatch(name)
                or re.fullmatch(r"-.*|[\d.]+[smh]?(?<!\.)", name)
            ):
                continue
            if name not in _BUILT_IN and name != ".":
                programs.append(name)
            if _INTERPRETER.fullmatch(name):
                scripts += _script(words[index + 1 :])
            if name not in _WRAPPERS:
                break
    scripts += [name for name in programs if name.endswith(".py") and "/" in name]

    def plain(names: list[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name and not set(name) & {_PATH, "$", "\n"}]

    return plain(programs), plain(scripts)


def _script(arguments: list[str]) -> list[str]:
    for index, argument in enumerate(arguments):
        if argument == "-m" and arguments[index + 1 :]:
            module = arguments[index + 1].replace(".", "/")
            return [f"{module}.py", f"{module}/__main__.py"]
        if argument in ("-c", "-"):
            break
        if not argument.startswith("-"):
            return [argument] if len(argument) < 200 else []
    return []

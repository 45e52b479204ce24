"""Plain text and JSONL chats, as windows of tokens for a language model."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from htpforge.errors import UserError
from htpforge.language.forms import TOKENS
from htpforge.language.text import Text
from htpforge.model.arrays import Feed
from htpforge.samples.store import SampleSet, evenly_spaced, write_samples
from htpforge.sources.archives import unpacked

ENDINGS = ".txt", ".md", ".jsonl"
LONGEST_WINDOW = 512
MOST_BYTES = 20 * 10**6
USUAL_LIMIT = 256
_CHAT = (
    'Write one chat on each line, as {"messages": [{"role": "user", "content": "..."}]}, or {"text": "..."}.'
)

Window = tuple[str, list[int]]


def collect_text(
    folder: Path, text: Text, data: Path, holdout: Path | None, limit: int | None, holdout_fraction: float
) -> SampleSet:
    """Without `holdout`, the end of the text is held out."""
    windows = read_windows(text, data, least=1 if holdout or not holdout_fraction else 2)
    held = read_windows(text, holdout) if holdout else []
    windows, held = (
        [each[i] for i in evenly_spaced(len(each), limit or USUAL_LIMIT)] for each in (windows, held)
    )
    if not holdout and holdout_fraction:
        count = min(max(round(len(windows) * holdout_fraction), 1), len(windows) - 1)
        windows, held = windows[:-count], windows[-count:]
    # The first token of a window gets huge activations, so some must start as the app's prompts will.
    if text.template:
        opening = text.start + text.tokens(text.chat([{"role": "user", "content": "Go on."}], to_answer=True))
        source, tokens = windows[0]
        windows[0] = source, (opening[: len(tokens) // 2] + tokens[len(text.start) :])[: len(tokens)]

    def feeds(some: list[Window]) -> Iterator[tuple[str, Feed]]:
        return ((source, {TOKENS: np.array([tokens], np.int32)}) for source, tokens in some)

    return write_samples(folder, [TOKENS], feeds(windows), feeds(held))


def read_windows(text: Text, path: Path, least: int = 1) -> list[Window]:
    """The files' tokens, one after the other, in windows that do not overlap."""
    start = text.start
    length, windows, waiting = (
        min(text.settings.context_length, LONGEST_WINDOW) - len(start),
        list[Window](),
        list[int](),
    )
    for name, document in _documents(text, path):
        waiting += text.tokens(document)
        whole = len(waiting) - len(waiting) % length
        windows += [
            (f"{name}, window {at // length + 1}", start + waiting[at : at + length])
            for at in range(0, whole, length)
        ]
        waiting = waiting[whole:]
    if len(windows) < least:
        raise UserError(
            f"{path} has {len(windows) * length + len(waiting)} tokens, and {least * length} are the least.",
            "Give more text: 20,000 tokens are a good amount.",
        )
    return windows


def _documents(text: Text, path: Path) -> Iterator[tuple[str, str]]:
    if not path.exists():
        raise UserError(f"{path}: there is no such file or folder.", "Check the path.")
    if path.is_file() and path.suffix.lower() in ENDINGS:
        yield from _read(text, [path], path.parent)
        return
    fix = f"Give a language model plain text or chats, in files that end with {', '.join(ENDINGS)}."
    if path.is_file() and path.suffix.lower() not in (".zip", ".tar", ".gz", ".tgz", ".xz"):
        raise UserError(f"{path} is no text file, by its name.", fix)
    with unpacked(path) as folder:
        found = sorted(
            file for file in folder.rglob("*") if file.suffix.lower() in ENDINGS and file.is_file()
        )
        if not (visible := [file for file in found if "/." not in f"/{file.relative_to(folder)}"]):
            raise UserError(f"{path} holds no text.", fix)
        yield from _read(text, visible, folder)


def _read(text: Text, files: list[Path], folder: Path) -> Iterator[tuple[str, str]]:
    if (size := sum(file.stat().st_size for file in files)) > MOST_BYTES:
        raise UserError(
            f"{files[0] if len(files) == 1 else folder} has {size / 1e6:.0f} MB of text, "
            f"and the limit is {MOST_BYTES // 10**6}.",
            "Give a part of it: 1 MB is more than calibration uses.",
        )
    for file in files:
        name = file.relative_to(folder).as_posix()
        try:
            content = file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{file}: byte {error.start} is not UTF-8.", "Save the file as UTF-8.") from None
        if file.suffix.lower() != ".jsonl":
            yield name, content
            continue
        for number, line in enumerate(content.split("\n"), 1):
            if line.strip():
                yield f"{name}:{number}", _line(text, line, f"{file}:{number}")


def _line(text: Text, line: str, place: str) -> str:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not JSON: {getattr(error, 'msg', error)}.", _CHAT) from None
    if isinstance(entry, dict) and isinstance(entry.get("text"), str) and "messages" not in entry:
        return entry["text"] + "\n"
    messages = entry.get("messages") if isinstance(entry, dict) else entry
    if not isinstance(messages, list) or not all(
        isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))
        for each in messages
    ):
        raise UserError(f"{place} has no `messages`, each with a `role` and a `content` of text.", _CHAT)
    if not text.template:
        raise UserError(f"{place} is a chat, but the model has no chat template.", "Give plain text.")
    try:
        return text.chat(messages)
    except UserError as error:
        raise UserError(f"{place}: {error.message}", "Mend or remove that line.") from None

"""The forms that labels come in: tables of text, COCO JSON, and one sub-folder a class."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from htpforge.errors import UserError
from htpforge.samples.reader import SAMPLE_ENDINGS, visible_files
from htpforge.sources.archives import unpacked
from htpforge.sources.lfs import refuse_lfs_pointer

MOST_BYTES = 256 << 20
_TITLES = ("label", "text", "transcription", "class", "class_name", "category", "target", "words", "gt")
_FORMS = "Write a line for each sample: its path, a tab or a comma, and its label."
Row = tuple[int, list[str]]  # A line's number and its cells.


@dataclass(frozen=True)
class Entry:
    place: str
    path: str  # The sample's, as written.
    label: Any  # Text, or a list of COCO annotations.
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class LabelFile:
    entries: list[Entry]
    categories: dict[int, str] = field(default_factory=dict)


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path}: it is past the limit of {MOST_BYTES >> 20} MiB.", "Keep only what is used.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text.", "Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path}: this is not UTF-8 text.", "Save the file as UTF-8.")
    return text


def read_label_file(path: Path, names_sample: Callable[[str], bool]) -> LabelFile:
    """`names_sample` says whether a path is a sample's, which decides how a table is divided."""
    with unpacked(path) as found:
        if found.is_dir():
            return _class_folders(found, path)
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        return _coco(text, path)
    return LabelFile(list(_table(text, path, names_sample)))


def _class_folders(folder: Path, shown: Path) -> LabelFile:
    files = [PurePosixPath(name) for name in sorted(visible_files(folder))]
    entries = [
        Entry(f"{shown.name}/{file}", f"{shown.name}/{file}", file.parent.name)
        for file in files
        if file.parent.name and file.suffix.lower() in SAMPLE_ENDINGS
    ]
    if not entries:
        raise UserError(
            f"{shown}: a folder of labels has one sub-folder of samples for each class, and this has none.",
            "Give the label file itself, or sort the samples into sub-folders.",
        )
    return LabelFile(entries)


def _coco(text: str, path: Path) -> LabelFile:
    fix = "A JSON file of labels must be in COCO's format, with images, annotations and categories."
    place = str(path)
    try:
        document = json.loads(text)
        categories = {int(each["id"]): str(each["name"]) for each in document["categories"]}
        entries: dict[Any, Entry] = {}
        for number, image in enumerate(document["images"]):
            place = f"{path}: images[{number}]"
            size = (int(image["width"]), int(image["height"])) if image.get("width") else None
            if image["id"] in entries:
                raise ValueError(f"the id {image['id']} is used twice")
            entries[image["id"]] = Entry(f"{path.name}: images[{number}]", str(image["file_name"]), [], size)
        place = str(path)
        for number, each in enumerate(document["annotations"]):
            place = f"{path}: annotations[{number}]"
            for key, known in (("image_id", entries), ("category_id", categories)):
                if each[key] not in known:
                    raise ValueError(f"its {key} {each[key]!r} is not listed")
            left, top, width, height = map(float, each["bbox"])
            if not math.isfinite(left + top + width + height):
                raise ValueError(f"its bbox is {each['bbox']}")
            box = {"bbox": [left, top, width, height], "area": float(each.get("area", width * height))}
            kind = {"category_id": int(each["category_id"]), "iscrowd": int(each.get("iscrowd", 0))}
            entries[each["image_id"]].label.append(box | kind)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.", fix) from None
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{place}: {cause}.", fix) from None
    return LabelFile(list(entries.values()), dict(sorted(categories.items())))


def _divisions(text: str, path: Path) -> Iterator[tuple[str, list[Row]]]:
    """Each way to divide the lines, with its separator. In PaddleOCR's files a quote is plain text."""
    lines = list(enumerate(text.split("\n"), 1))
    if path.suffix.lower() not in (".csv", ".tsv"):
        yield "\t", [(number, list(map(_unquoted, line.split("\t")))) for number, line in lines]
    for separator in "\t,;|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            yield separator, [(reader.line_num, cells) for cells in reader]
        except csv.Error:
            continue
    yield " ", [(number, line.split(maxsplit=1)) for number, line in lines]
    yield " ", [(number, line.rsplit(maxsplit=1)) for number, line in lines]


def _unquoted(cell: str) -> str:
    """A spreadsheet wraps a cell that holds quotes, and doubles those."""
    is_wrapped = '""' in cell[1:-1] and re.fullmatch(r'"(?:[^"]|"")*"', cell)
    return cell[1:-1].replace('""', '"') if is_wrapped else cell


def _table(text: str, path: Path, names_sample: Callable[[str], bool]) -> Iterator[Entry]:
    most, column, separator = 0, 0, ""
    rows: list[Row] = []
    for between, divided in _divisions(text, path):
        for index in range(1 if between == " " else 4):
            count = sum(len(cells) > max(index, 1) and names_sample(cells[index]) for _, cells in divided)
            if count > most:
                most, column, separator, rows = count, index, between, divided
    if not most:
        first = next((line for line in text.split("\n") if line.strip()), None)
        cause = (
            f"no line names a sample and its label. The first is {first[:80]!r}" if first else "it is empty"
        )
        raise UserError(f"{path}: {cause}.", _FORMS)
    rows = [(n, cells) for n, cells in rows if "".join(cells).strip() and not cells[0].startswith("# ")]

    def is_entry(cells: list[str]) -> bool:
        name = "".join(cells[column : column + 1]).strip()
        return names_sample(name) or PurePosixPath(name).suffix.lower() in SAMPLE_ENDINGS

    start = next((index for index, (_, cells) in enumerate(rows) if is_entry(cells)), 0)
    titles = [re.sub(r"\W+", "_", cell.strip().lower()) for cell in rows[start - 1][1]] if start else []
    rows = rows[start:]
    wanted = _label_column(titles, rows, column, path)
    is_last = not any(titles[wanted + 1 :]) and wanted > column  # Then it may hold the separator.
    for number, cells in rows:
        label = separator.join(cells[wanted : None if is_last else wanted + 1])
        if is_last and not "".join(cells[wanted + 1 :]).strip():
            label = "".join(cells[wanted : wanted + 1])
        if re.match(r"\s*\[\s*\{", label):
            read_boxes(label, f"{path}:{number}")
        yield Entry(f"{path.name}:{number}", "".join(cells[column : column + 1]).strip(), label.strip())


def _label_column(titles: list[str], rows: list[Row], column: int, path: Path) -> int:
    others = [index for index in range(len(titles)) if index != column]
    if titled := [index for title in _TITLES for index in others if titles[index] in (title, f"{title}s")]:
        return titled[0]
    filled = [{i for i, cell in enumerate(cells) if cell.strip() and i != column} for _, cells in rows]
    everywhere = set.intersection(*filter(None, filled)) if any(filled) else set()
    if len(everywhere) > 1 or sum(bool(titles[index]) for index in others) > 1:
        raise UserError(
            f"{path}:{rows[0][0]}: it has several columns beside the paths, and none is titled `label`.",
            "Title the column of labels so, in a line above the first.",
        )
    return min(everywhere, default=column + 1)


def read_boxes(label: Any, place: str) -> list[tuple[list[tuple[float, float]], str]]:
    """The corners and the text of each box in a line of PaddleOCR's detection labels."""
    try:
        return [
            ([(float(x), float(y)) for x, y in box["points"]], str(box.get("transcription", "")))
            for box in json.loads(label)
        ]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"a box has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{place}: this is no list of text boxes: {cause}.",
            'Write it like [{"transcription": "text", "points": [[0, 0], [9, 0], [9, 5], [0, 5]]}].',
        ) from None

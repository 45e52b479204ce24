"""Writing the bundle's README and header, and choosing its examples."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from htpforge.model.placement import where_it_runs
from htpforge.qnn.formats.cpp import c_string
from htpforge.qnn.socs import all_socs
from htpforge.release import wording
from htpforge.release.app.examples import EXAMPLES

HERE = Path(__file__).parent
Entry = Mapping[str, Any]


def chips_of(binary: Entry) -> list[str]:
    """All part numbers that share its id."""
    return sorted({binary["soc"], *(soc.name for soc in all_socs() if soc.id == binary["soc_id"])})


def for_the_app(
    name: str, version: str | None, binaries: Sequence[Entry], extras: Sequence[str]
) -> dict[str, bytes]:
    """By their paths in the bundle. `binaries` are the manifest's."""
    graphs = [graph for binary in binaries for graph in binary["graphs"]]
    has_dictionary = "files/dictionary.txt" in extras or any(
        "dictionary" in g.get("postprocess", {}) for g in graphs
    )
    reads_text = has_dictionary and any(map(_reads_lines, graphs))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"c": c_string, "md": _as_text, "prod": math.prod}
    values = {
        "title": " ".join(filter(None, (name, version))),
        "binaries": binaries,
        "reads_text": reads_text,
    }
    values |= {"wording": wording, "where_it_runs": where_it_runs, "extras": extras}
    made = {"README.md": "README.md.jinja", "include/graphs.h": "graphs.h.jinja"}
    copied = [file for file in EXAMPLES if reads_text or file.name != "read_text.py"]
    return {path: environment.get_template(file).render(values).encode() for path, file in made.items()} | {
        f"examples/{file.name}": file.read_bytes() for file in copied
    }


def _reads_lines(graph: Entry) -> bool:
    is_image = "resize" in (graph["preprocess"] or {})
    return is_image and len(graph["outputs"][0]["source"]["shape"]) == 3


def _as_text(value: object) -> str:
    """Markdown that shows it as it is."""
    return re.sub(r"[\\`*\[\]<>|&#~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))

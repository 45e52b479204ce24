import difflib
import runpy

from htpforge.pipeline.stage_types import built_in_types
from htpforge.schemas import load
from support import REPO


def test_the_reference_is_what_the_schemas_stages_and_commands_say():
    current = runpy.run_path(str(REPO / "docs" / "make_reference.py"))["page"]()
    committed = (REPO / "docs" / "reference.md").read_text(encoding="utf-8")
    changes = list(difflib.unified_diff(committed.splitlines(), current.splitlines(), n=0, lineterm=""))
    assert not changes, "\n".join(["Run `python docs/make_reference.py`. It will change:", *changes[2:]])


def test_every_option_of_every_stage_type_is_described():
    options = {
        f"{name}.{option}": schema
        for name in built_in_types()
        for option, schema in load(f"stages/{name}")["properties"].items()
    }
    assert "release.files" in options
    assert [name for name, schema in options.items() if "description" not in schema] == []

"""The quick reading of htpforge's own imports finds all that the full one does."""

import pytest

from htpforge.pipeline.imports import read_imports
from support import REPO


def test_both_readings_agree_on_every_file_of_htpforge():
    files = [*(REPO / "src").rglob("*.py"), *(REPO / "stages").glob("*.py")]
    assert len(files) > 100
    for file in files:
        assert sorted(read_imports(file, ours=True)) == sorted(read_imports(file, ours=False)), file


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    from a import (\n        b,\n    )",
        "from a import (\n    b,  # Why.\n)",
        "from a import(b)",
        "from a \\\n    import b",
        "from a import c, \\\n    b",
        "if True: import a.b",
        "import c; import a.b",
        "import c\r\nimport a.b\r",
        "import\ta.b",
        "import importlib\nimportlib.import_module('a.b')",
        "'''\nimport all of them\n'''\nimport a.b",
    ],
)
def test_an_import_is_found_however_it_is_laid_out(tmp_path, text):
    (tmp_path / "file.py").write_bytes(f'"""A module."""\n{text}\n'.encode())
    assert (0, "a.b") in read_imports(tmp_path / "file.py", ours=True)

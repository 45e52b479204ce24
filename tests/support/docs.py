"""Turns a Markdown page into the bash script that a reader would type.

`sh` blocks, and the `$ ` lines of `console` blocks, run in order in one shell. Comments before a block:

    <!-- not run: REASON -->   the block cannot run in a test
    <!-- fails -->             the block must exit with an error
    <!-- file: PATH -->        the block, in any language, is saved as this file
    <!-- setup: COMMANDS -->   commands that the reader does not see, such as a stand-in for a download
"""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

from support import REPO

PAGES = {
    path.relative_to(REPO).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(REPO.glob(pattern))
}
SHELLS = ("sh", "bash", "shell", "console")
_DIRECTIVE = re.compile(r"<!--\s*(not run|fails|file|setup)\b:?(.*?)-->", re.DOTALL)


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    marks: dict

    @property
    def commands(self):
        if self.language != "console":
            return self.text if self.language in SHELLS else ""
        return "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", self.text, re.MULTILINE))

    @property
    def runs(self):
        return bool(self.commands) and not self.marks.keys() & {"not run", "file"}


def blocks(markdown):
    found, marks = [], {}
    for token in MarkdownIt().parse(markdown):
        if token.type == "fence":
            found.append(Block(token.map[0] + 1, token.info.split(" ")[0], token.content, marks))
            marks = {}
        elif token.type == "html_block":
            for name, value in _DIRECTIVE.findall(token.content):
                if name == "setup":
                    found.append(Block(token.map[0] + 1, "sh", value.strip() + "\n", {}))
                else:
                    marks[name] = value.strip()
    return found


def script(name, markdown):
    """Empty if the page has nothing to run."""
    parts, found = [], blocks(markdown)
    for block in found:
        parts.append(f"echo {shlex.quote(f'--- {name}:{block.line}')}")
        if "file" in block.marks:
            path = shlex.quote(block.marks["file"])
            parts.append(f'mkdir -p "$(dirname {path})"; printf %s {shlex.quote(block.text)} > {path}')
        elif block.runs and "fails" in block.marks:
            parts.append(f"set +e; (set -e\n{block.commands}); failed=$?; set -e")
            parts.append('[ "$failed" != 0 ] || { echo "This block should have failed."; exit 1; }')
        elif block.runs:
            # `set -e` overlooks a failure before `&&`, so the block's last status is tested too.
            parts.append(f'{block.commands}[ "$?" = 0 ]')
    return "\n".join(["set -e", *parts]) + "\n" if any(block.runs for block in found) else ""

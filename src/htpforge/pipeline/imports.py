"""Finds the code that a stage may run, by reading its imports. Nothing is executed."""

import ast
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path

from htpforge.pipeline.model import Code

_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")
_DYNAMIC_IMPORTS = {"import_module", "iter_modules", "walk_packages", "__import__"}
_NOT_DATA = (".py", ".pyc", ".pyi", ".typed", ".md", ".orig", "~")
_NO_DATA_IN = ("htpforge/schemas/", "htpforge/stages/")  # What a schema does to options is in the key.
_IMPORT_STATEMENT = re.compile(rb"\n(?<!\\\n) *((?:from [\w.]+ )?import (?:\([\w\s,]*\)|[\w., ]+))(?=\n|  #)")
_SIGNS_OF_IMPORT = [  # Each starts with plain text, which is found much faster than a choice.
    re.compile(sign.encode())
    for sign in (r"import(?<!_import)\W", r"htpforge\.(?<=[\"'].{9})", *_DYNAMIC_IMPORTS)
]

Import = tuple[int, str]
"""How many dots an import starts with, and the rest. A name that ends in `*` means all modules there."""


def _parse(source: bytes, *, ours: bool) -> ast.Module:
    """Our own files are many, and formatted alike. Most need only their import statements parsed."""
    if ours:
        pieces = _IMPORT_STATEMENT.split(source)
        statements, rest = b"\n".join(pieces[1::2]), b"".join(pieces[::2])
        if not any(sign.search(rest) for sign in _SIGNS_OF_IMPORT):
            with contextlib.suppress(SyntaxError):  # A line of a docstring can start like an import.
                return ast.parse(statements)
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def read_imports(file: Path, *, ours: bool) -> list[Import]:
    """Imports at any depth, and texts that may name a module, as for `python -m`."""
    try:
        tree = _parse(file.read_bytes(), ours=ours)
    except (SyntaxError, ValueError, OSError):
        return []  # Whatever runs the file reports this.
    found: list[Import] = []
    is_bare = all(isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body)
    for node in tree.body if is_bare else ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(node.level, f"{node.module or ''}.{alias.name}".strip(".*")) for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value.startswith("htpforge.") and _DOTTED_NAME.fullmatch(node.value):
                found.append((0, node.value))
        elif isinstance(node, ast.Call):
            if getattr(node.func, "attr", getattr(node.func, "id", "")) not in _DYNAMIC_IMPORTS:
                continue
            named = getattr(node.args[0], "value", None) if node.args else None
            found.append((0, named) if isinstance(named, str) and named[:1] != "." else (1, "*"))
    return found


class CodeFinder:
    """`watch` is told of each path whose change, or arrival, would change an answer."""

    def __init__(self, root: Path, watch: Callable[[Path], None]) -> None:
        self.root = root
        self.watch = watch
        self._imports: dict[Path, list[Import]] = {}
        self._own_modules: dict[str, list[tuple[Path, str]]] = {}
        self._look_up = cache(self._part)
        self.version = cache(self._version)

    def of_file(self, file: str) -> Code:
        path = Path(os.path.normpath(self.root / Path(file).expanduser()))
        self.watch(path)
        return self._closure([(path, self._label(path))] if path.is_file() else [], path.parent)

    def of_module(self, name: str) -> Code:
        return self._closure(list(self._installed(name, follow=True)), None, name.partition(".")[0])

    def _version(self, distribution: str) -> str:
        try:
            found = importlib.metadata.distribution(distribution)
        except importlib.metadata.PackageNotFoundError:
            return "not installed"
        if folder := getattr(found, "_path", None):
            self.watch(Path(folder, "METADATA"))
        return found.version

    def _label(self, path: Path) -> str:
        return f"./{path.relative_to(self.root).as_posix()}" if path.is_relative_to(self.root) else path.name

    @cached_property
    def _distributions(self) -> dict[str, list[str]]:
        return dict(importlib.metadata.packages_distributions())

    def _packages(self, library: str) -> dict[str, str]:
        if (version := self.version(library)) != "not installed":
            return {library: version}
        return {name: self.version(name) for name in self._distributions.get(library, ())}

    def _below(self, folder: Path, name: str, label: str) -> Iterator[tuple[Path, str]]:
        """The files that importing a dotted name from a folder runs."""
        if name == "*":
            self.watch(folder)
            yield from ((file, f"{label}{file.name}") for file in sorted(folder.glob("*.py")))
            return
        for part in filter(None, name.split(".")):
            files, inner = self._look_up(folder, part, label)
            yield from files
            if inner is None:
                return
            folder, label = inner, f"{label}{part}/"

    def _part(self, folder: Path, part: str, label: str) -> tuple[list[tuple[Path, str]], Path | None]:
        """The files that one part of a dotted name runs, and the folder that holds the next, if any."""
        paths = [(folder / relative, label + relative) for relative in (f"{part}/__init__.py", f"{part}.py")]
        for path, _ in () if label.startswith("htpforge/") else paths:
            self.watch(path)
        inner = folder / part
        return [each for each in paths if each[0].is_file()], inner if inner.is_dir() else None

    def _installed(self, name: str, follow: bool) -> Iterator[tuple[Path, str]]:
        """The files of a module on sys.path. A package in site-packages has a version instead."""
        top, _, rest = name.partition(".")
        if top == "htpforge" and rest.partition(".")[0] in ("stages", "schemas"):  # These lie elsewhere.
            yield from self._installed(top, follow)
            top, rest = f"{top}.{rest.partition('.')[0]}", rest.partition(".")[2]
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return
        folders = list(spec.submodule_search_locations or ()) if spec else []
        origin = spec.origin if spec and spec.has_location else None
        if not follow and re.search(r"(site|dist)-packages", origin or "".join(folders)):
            return
        label = top.replace(".", "/")
        if origin:
            yield Path(origin), f"{label}/__init__.py" if folders else Path(origin).name
        for folder in folders:
            yield from self._below(Path(folder), rest, f"{label}/")

    def _data(self, folder: Path, label: str) -> Iterator[tuple[Path, str]]:
        """Templates and tables that are kept beside a package's modules."""
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith((".", "__")) or entry.name.endswith(_NOT_DATA):
                continue
            if entry.is_file():
                yield entry, label + entry.name
            elif entry.is_dir() and not any(entry.glob("*.py")):
                yield from self._data(entry, f"{label}{entry.name}/")

    def _closure(self, pending: list[tuple[Path, str]], home: Path | None, own: str = "") -> Code:
        code: Code = {"files": {}, "packages": {}, "libraries": []}
        seen: set[Path] = set()
        resolved: set[tuple[str, bool]] = set()
        for file, label in pending:
            if file in seen:
                continue
            seen.add(file)
            self.watch(file)
            while label in code["files"]:
                label += "'"
            code["files"][label] = str(file)
            ours = label.startswith("htpforge/")
            has_data = label.startswith(("htpforge/", f"{own}/")) and not label.startswith(_NO_DATA_IN)
            if has_data and file.name == "__init__.py":
                pending += self._data(file.parent, label.removesuffix(file.name))
            if file not in self._imports:
                self._imports[file] = read_imports(file, ours=ours) if file.suffix == ".py" else []
            for level, name in self._imports[file]:
                if level:
                    above = "".join(f"{part}/" for part in label.split("/")[:-level])
                    pending += self._below(file.parents[min(level, len(file.parents)) - 1], name, above)
                elif (name, ours) not in resolved:
                    resolved.add((name, ours))
                    pending += self._absolute(name, None if ours else home, own, code, ours)
        return code

    def _own(self, name: str) -> list[tuple[Path, str]]:
        """Most of ours end in a name inside a module, which adds no file to that module's."""
        if name not in self._own_modules:
            module = name.rpartition(".")[0]
            files = self._own(module) if module.startswith("htpforge.") else []
            is_inside = files and files[-1][1] == f"{module.replace('.', '/')}.py"
            self._own_modules[name] = files if is_inside else list(self._installed(name, follow=True))
        return self._own_modules[name]

    def _absolute(
        self, name: str, home: Path | None, own: str, code: Code, ours: bool
    ) -> list[tuple[Path, str]]:
        top = name.partition(".")[0]
        for folder in dict.fromkeys([home, self.root]) if home and top != "htpforge" else ():
            label = (
                "" if not folder.is_relative_to(self.root) else f"{self._label(folder)}/".replace("/./", "/")
            )
            if local := list(self._below(folder, name, label)):
                return local
        if top in sys.stdlib_module_names:
            return []
        if top in ("htpforge", own):
            return self._own(name)
        if not ours and (files := list(self._installed(name, follow=False))):
            return files
        if top not in code["libraries"]:
            code["libraries"].append(top)
            if not ours:  # Built-in types declare theirs, leaving out those that shape no output.
                code["packages"] |= self._packages(top)
        return []

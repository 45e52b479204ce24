"""Loads what `uses` and options of format `function` name."""

import contextlib
import importlib
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from htpforge.api import StageType
from htpforge.errors import UserError, did_you_mean
from htpforge.pipeline.model import Code

ENTRY_POINTS = "htpforge.stages"
_BUILT_IN = "htpforge.stages"


def split_file(reference: str) -> tuple[str, str] | None:
    """The file and the name in `file.py` or `file.py:name`; None for anything else."""
    if reference.endswith(".py"):
        return reference, ""
    file, _, name = reference.rpartition(":")
    return (file, name) if file.endswith(".py") else None


@cache
def built_in_types() -> tuple[str, ...]:
    folders = importlib.import_module(_BUILT_IN).__path__
    return tuple(sorted(file.stem for folder in folders for file in Path(folder).glob("[!_]*.py")))


def module_of(uses: str) -> tuple[str, str]:
    """The module of a built-in type or an entry point, and the name in it if one is given."""
    if uses in built_in_types():
        return f"{_BUILT_IN}.{uses}", ""
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    if uses in installed.names:
        return installed[uses].module, installed[uses].attr or ""
    known = [*built_in_types(), *sorted(installed.names)]
    fix = did_you_mean(uses, known) or f"Use one of {', '.join(known)}, or a file such as ./stages/mine.py."
    raise UserError(f"there is no stage type {uses}.", fix)


def drop_bytecode(code: Code) -> None:
    """Python trusts a .pyc while its source keeps its size and its second. A key sees finer edits."""
    for label, path in code["files"].items():
        if label.startswith("htpforge/") or "site-packages" in path:
            continue
        file = Path(path)
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            with contextlib.suppress(OSError):
                compiled.unlink()


def _import_file(root: Path, file: str) -> ModuleType:
    """Run a file that may import its neighbours, and modules at the repo's root."""
    path = Path(os.path.normpath(root / Path(file).expanduser()))
    if not path.is_file():
        raise UserError(f"{file} does not exist.", "Paths start at the folder of pipeline.yaml.")
    package = f"_htpforge_{os.fsencode(path.parent).hex()}"
    name = f"{package}.{path.stem}"
    if name in sys.modules:
        return sys.modules[name]
    folders = list(dict.fromkeys([str(path.parent), str(root)]))
    sys.path[:] = folders + [folder for folder in sys.path if folder not in folders]
    for stem, other in list(
        sys.modules.items()
    ):  # Another folder's file of a neighbour's name may be loaded.
        loaded = "" if "." in stem else getattr(other, "__dict__", {}).get("__file__") or ""
        if loaded.startswith(f"{root}{os.sep}") and "site-packages" not in loaded:
            neighbour = path.with_name(f"{stem}.py")
            if loaded != str(neighbour) and neighbour.exists():
                del sys.modules[stem]
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.dont_write_bytecode = writes_bytecode
    return module


def describe_crash(error: BaseException, root: Path) -> str:
    """One line on an exception in a stage's own code: what it is, and where it was raised."""
    import traceback

    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
        text = error.msg
    own = [f for f in frames if Path(f[0]).is_relative_to(root) and "site-packages" not in f[0]]
    file, line = (own or frames)[-1]
    return f"{type(error).__name__}: {text} ({file.removeprefix(f'{root}{os.sep}')}:{line})"


def load_stage_type(root: Path, uses: str) -> StageType:
    in_file = split_file(uses)
    source, name = in_file or module_of(uses)
    try:
        module = _import_file(root, source) if in_file else importlib.import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{source} cannot be loaded: {describe_crash(error, root)}.") from error
    found = {key: value for key, value in vars(module).items() if isinstance(value, StageType)}
    own = {key: value for key, value in found.items() if value.run.__module__ == module.__name__} or found
    if name in found:
        return found[name]
    if name or not own:
        fix = did_you_mean(name, found) or "Declare one with @htpforge.stage(...)."
        raise UserError(f"{source} has no stage type {name}".rstrip() + ".", fix)
    if len(own) > 1:
        fix = f"Name one: {source}:{next(iter(own))}."
        raise UserError(f"{source} has several stage types: {', '.join(own)}.", fix)
    return next(iter(own.values()))


def load_function(root: Path, reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    try:
        module = _import_file(root, file)
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} cannot be loaded: {describe_crash(error, root)}.") from error
    if not callable(getattr(module, name, None)):
        fix = did_you_mean(name, [key for key, value in vars(module).items() if callable(value)])
        raise UserError(f"{file} has no function {name}.", fix)
    return getattr(module, name)

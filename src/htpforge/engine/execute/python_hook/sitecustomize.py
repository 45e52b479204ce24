"""Makes Python's importer say what it looks for, in every Python that an observed task starts.

The importer lists a folder and then searches that list in memory. Seen from outside, it would depend on every
name there. So it names each module, and owns up to its listings, by asking for paths that cannot exist.

This file is on the task's PYTHONPATH. It runs under the user's Python, so it needs nothing of htpforge's.
"""

import os
import sys
from importlib.machinery import FileFinder

ROOT = "HTPFORGE_OBSERVED"
LOOKED_FOR = "/\x01"
LISTS_NEXT = "\x02"
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "importlib_metadata")


def _own_up(event: str, arguments: tuple) -> None:
    if event == "os.listdir":
        caller = sys._getframe().f_back
        name = caller.f_globals.get("__name__", "") if caller else ""
        if name.startswith(_IMPORTERS):
            if "metadata" in name:
                os.access(str(arguments[0]) + LOOKED_FOR + "*-info", os.F_OK)
            os.access(LISTS_NEXT, os.F_OK)


def install(root: str) -> None:
    find_spec, hooks = FileFinder.find_spec, [_own_up]

    def announce(self: FileFinder, fullname: str, target: None = None) -> object:
        folder = os.path.join(os.path.abspath(self.path), "")
        if folder.startswith(root + "/") and "-packages/" not in folder:
            if hooks:  # Not before it is needed: it slows Python a little.
                sys.addaudithook(hooks.pop())
            os.access(self.path + LOOKED_FOR + fullname.rpartition(".")[2], os.F_OK)
        return find_spec(self, fullname, target)

    FileFinder.find_spec = announce  # type: ignore[method-assign,assignment]


if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != _here]
    if ROOT in os.environ and hasattr(sys, "addaudithook"):
        install(os.environ[ROOT])
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The one that this file hides, if there is one.
    except ImportError:
        sys.modules[__name__] = _this

"""Where the shared cache and the farm are. None of this reaches a key, the lock or a manifest."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from htpforge.errors import UserError
from htpforge.pipeline.model import PIPELINE, Plan

CACHE = "HTPFORGE_REMOTE_CACHE"
MODE = "HTPFORGE_REMOTE_CACHE_MODE"
TIMEOUT = "HTPFORGE_REMOTE_CACHE_TIMEOUT"
SCHEDULER = "HTPFORGE_SCHEDULER"

_MODES = ("read-write", "read-only")
_DEFAULT_TIMEOUT = 20


class Settings(NamedTuple):
    url: str
    writable: bool
    timeout: float
    scheduler: str  # "" without a farm.


def read_settings(plan: Plan, root: Path) -> Settings | None:
    """None if there is no shared cache. The environment has the last word."""
    written = plan.settings.get("remote_cache") or {}
    written = written if isinstance(written, dict) else {"url": written}
    url = _unless_off(os.environ.get(CACHE, "").strip() or str(written.get("url") or ""))
    scheduler = _unless_off(os.environ.get(SCHEDULER, "").strip())
    if not url:
        if scheduler:
            raise UserError(
                f"{SCHEDULER} is set, but there is no shared cache for the workers' inputs and outputs.",
                f"Set {CACHE} to a folder or an S3 URL that every worker can reach.",
            )
        return None

    def setting(variable: str, key: str, default: object) -> tuple[str, str]:
        """A value, and how a message introduces it."""
        if value := os.environ.get(variable, "").strip():
            return value, f"{variable} cannot be {value}"
        value = str(written.get(key, default))
        return value, f"{PIPELINE}: remote_cache.{key} cannot be {value}"

    is_web = url.lower().startswith(("http://", "https://"))
    mode, fault = setting(MODE, "mode", _MODES[0])
    if (mode := mode.lower()) not in _MODES:
        raise UserError(f"{fault}.", f"Use {' or '.join(_MODES)}.")
    if is_web and scheduler:
        raise UserError(
            "An http(s):// shared cache can only be read, but a farm's files travel through it.",
            f"Set {CACHE} to a folder or an S3 URL, or {SCHEDULER}=off.",
        )
    if scheduler and mode == "read-only":
        raise UserError(
            f"{SCHEDULER} is set, but the shared cache is read-only, and the farm's files travel through it.",
            f"Set {MODE}=read-write, or {SCHEDULER}=off.",
        )
    timeout, fault = setting(TIMEOUT, "timeout", _DEFAULT_TIMEOUT)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", timeout) or not float(timeout):
        raise UserError(f"{fault}.", "Give a number of seconds above 0.")
    if re.match(r"(s3a?|gs|gcs)://(/|$)", url):  # As an unset shell variable leaves it.
        raise UserError(f"The shared cache {url} names no bucket.", "Write it as s3://BUCKET/PREFIX.")
    if "://" not in url:
        url = os.path.abspath(root / os.path.expanduser(url))
    return Settings(url, mode == "read-write" and not is_web, float(timeout), scheduler)


def _unless_off(value: str) -> str:
    return "" if value.lower() == "off" else value

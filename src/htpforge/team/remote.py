"""Whole files to and from an fsspec URL, each within a time limit."""

import base64
import contextlib
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from htpforge.team.secrets import scrub

T = TypeVar("T")

SLOWEST = 100_000
"""Bytes a second. A transfer has the time limit, and on top of it as long as its bytes take at this rate."""

_OBJECT_STORES = {"s3", "gs", "abfs"}  # An upload appears whole or not at all, and there are no folders.

# When a connection is cut, aiohttp may leave a failed task behind, whose traceback asyncio would print.
logging.getLogger("asyncio").addHandler(logging.NullHandler())


class RemoteError(Exception):
    """The URL cannot be used. The message holds no credential."""


def _s3_options(configured: dict[str, Any]) -> dict[str, Any]:
    from aiobotocore.session import AioSession

    session = AioSession(profile=configured.get("profile"))
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")  # It asks the metadata address.
    retries = {"retries": {"max_attempts": 2, "mode": "standard"}}
    return {"session": session, "config_kwargs": retries | configured.get("config_kwargs", {})}


def _options(url: str) -> dict[str, dict[str, Any]]:
    """For each protocol in a URL, what keeps its library from looking for a cloud's metadata service."""
    import fsspec

    options = {}
    for protocol in (part.partition("://")[0] for part in url.split("::") if "://" in part):
        try:
            fsspec.get_filesystem_class(protocol)  # Importing it does not count against the time limit.
        except ImportError as error:
            if protocol not in ("s3", "s3a"):
                raise
            raise ImportError("s3fs is missing: run `pip install 'htpforge[remote]'`") from error
        configured = fsspec.config.conf.get(protocol, {})
        if protocol in ("s3", "s3a"):
            options[protocol] = _s3_options(configured)
        elif protocol in ("gs", "gcs") and "token" not in configured:
            options[protocol] = {"token": os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "anon")}
    return options


class Remote:
    """Every method raises RemoteError, and may be called from any thread."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        try:
            import fsspec
        except ImportError:
            raise RemoteError("fsspec is missing: run `pip install 'htpforge[remote]'`") from None
        try:
            options = _options(url)
        except Exception as error:
            raise self._explain(error) from None
        self._fs, root = self._limited(lambda: fsspec.url_to_fs(url, **options))
        root, mark, query = root.partition("?") if root.startswith("http") else (root, "", "")
        self._root, self._query = root.rstrip("/"), mark + query
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        self._is_s3 = "s3" in protocols
        self._has_folders = _OBJECT_STORES.isdisjoint(protocols)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}{self._query}"

    def _explain(self, error: BaseException) -> RemoteError:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return RemoteError(scrub(" ".join(str(text).split()), self._url)[:300].rstrip("."))

    def _limited(self, action: Callable[[], T], size: Callable[[], int] = lambda: 0) -> T:
        """Not all file systems can be interrupted, so an action that overstays is left to its thread."""
        future: Future[T] = Future()

        def attempt() -> None:
            try:
                future.set_result(action())
            except BaseException as error:
                future.set_exception(error)

        started = time.monotonic()
        threading.Thread(target=attempt, daemon=True).start()
        while not future.done():
            left = started + self._timeout + size() / SLOWEST - time.monotonic()
            if left <= 0:
                raise RemoteError(f"it is too slow (a request took over {time.monotonic() - started:.0f} s)")
            wait([future], left)
        if error := future.exception():
            raise self._explain(error) from None
        return future.result()

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such file."""

        def get() -> bool:
            try:
                self._fs.get_file(self._path(name), str(target))
            except FileNotFoundError:
                return False
            return target.is_file()

        return self._limited(get, lambda: target.stat().st_size if target.exists() else 0)

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

        def ask() -> int | None:
            try:
                self._fs.invalidate_cache()
                return self._fs.size(self._path(name))
            except FileNotFoundError:
                return None

        return self._limited(ask)

    def upload(self, source: Path, name: str) -> None:
        """No reader ever sees a part of it."""
        put = self._put_in_folder if self._has_folders else self._put_object
        size = source.stat().st_size
        self._limited(lambda: put(str(source), self._path(name)), lambda: size)

    def _put_object(self, source: str, path: str) -> None:
        checked = {}
        if self._is_s3:  # Without it, some servers keep an upload that was cut short.
            with open(source, "rb") as file:
                md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
            checked["ContentMD5"] = base64.b64encode(md5.digest()).decode()
        try:
            self._fs.put_file(source, path, **checked)
        except FileNotFoundError:  # The bucket. Another build may be making it too.
            with contextlib.suppress(OSError):
                self._fs.mkdir(self._root.partition("/")[0])
            self._fs.put_file(source, path, **checked)

    def _put_in_folder(self, source: str, path: str) -> None:
        partial = f"{path}.{os.urandom(6).hex()}.partial"
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        try:
            self._fs.put_file(source, partial)
            self._fs.mv(partial, path)
        except Exception:
            with contextlib.suppress(Exception):
                self._fs.rm_file(partial)
            raise

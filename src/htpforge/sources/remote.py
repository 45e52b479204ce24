"""Inputs given as URLs. Each is pinned, so it is fetched once and then needs no network."""

import hashlib
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from htpforge.api import Progress
from htpforge.errors import UserError

_HUB_URL = re.compile(
    r"hf://(?:models/(?=[\w.-]+/[\w.-]))?(?P<repo>(?:datasets/)?[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?P<path>/.*)?"
)


@dataclass(frozen=True)
class Source:
    url: str
    pin: str  # a file's sha256, or a hub repository's commit

    @property
    def is_commit(self) -> bool:
        return len(self.pin) == 40

    @property
    def label(self) -> str:
        """The URL without its query, which may hold a signature."""
        return self.url.partition("?")[0]

    @property
    def name(self) -> str:
        """What the download is called: readers go by a file's ending."""
        name = PurePosixPath(unquote(urlsplit(self.url).path).replace("\\", "/")).name
        return name if name.strip(".") and name.isprintable() else "download"


def parse_source(value: str | Mapping[str, object]) -> Source:
    """Read `{url, sha256}`, `{url, revision}`, `https://...#sha256=HEX` or `hf://owner/repo@COMMIT/path`."""
    fields = {"url": value} if isinstance(value, str) else {key: str(item) for key, item in value.items()}
    url, _, fragment = fields["url"].partition("#")
    sha256 = fields.get("sha256") or fragment.removeprefix("sha256=")
    revision = fields.get("revision")
    label = url.partition("?")[0]
    if url.startswith("hf://"):
        url, revision = _parse_hub_url(url, revision)
    else:
        _check_web_url(url)
        if revision:
            raise UserError(f"{label}: only hf:// URLs have a revision.", "Pin this one with sha256.")
    if sha256 and revision:
        raise UserError(f"{label}: it has both a sha256 and a revision.", "Keep one of them.")
    if sha256:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
            raise UserError(f"{label}: {sha256!r} is no sha256.", "Give the 64 digits that sha256sum prints.")
        return Source(url, sha256.lower())
    if revision and re.fullmatch(r"[0-9a-fA-F]{40}", revision):
        return Source(url, revision.lower())
    cause = f"revision {revision!r} can move" if revision else "it is not pinned"
    raise UserError(
        f"{label}: {cause}, so two builds could get different files.",
        f"Run `htpforge pin {label}`, and use the input that it prints.",
    )


def hub_parts(url: str) -> tuple[str, str | None, str]:
    """The repository, the revision if any, and the path inside."""
    match = _HUB_URL.fullmatch(url)
    if not match or ".." in url.split("/"):
        raise UserError(f"{url}: this is no hub URL.", "Write hf://OWNER/REPO or hf://OWNER/REPO/PATH.")
    return match["repo"], match["revision"], (match["path"] or "").strip("/")


def _parse_hub_url(url: str, revision: str | None) -> tuple[str, str | None]:
    repo, inline, path = hub_parts(url)
    return f"hf://{repo}/{path}".rstrip("/"), revision or inline


def _check_web_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError as error:
        raise UserError(f"An input's URL is malformed: {error}.", "Check its host and port.") from None
    if parts.username or parts.password:
        raise UserError(
            f"The URL for {host} holds a user name or password, which would end up in the manifest.",
            "Download the file yourself, and give its path.",
        )
    if parts.scheme not in ("https", "http") or not host:
        raise UserError(f"{url.partition('?')[0]}: htpforge cannot fetch this.", "Use https:// or hf://.")


def fetch(source: Source, downloads: Path, progress: Progress | None = None) -> Path:
    """The source's file or folder under `downloads`, fetched first unless it is there, whole."""
    from htpforge.sources.receipt import is_intact, write_receipt

    identity = f"{source.pin} {source.url if source.is_commit else source.name}"
    home = downloads / hashlib.sha256(identity.encode()).hexdigest()[:32]
    result = home / "files" / source.name
    if is_intact(home):
        return result

    from filelock import FileLock

    from htpforge.sources.download import download

    downloads.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not is_intact(home):
            shutil.rmtree(home, ignore_errors=True)
            result.parent.mkdir(parents=True)
            try:
                download(source, result, progress or (lambda *_: None))
            except BaseException:
                shutil.rmtree(home, ignore_errors=True)
                raise
            write_receipt(home)
    return result

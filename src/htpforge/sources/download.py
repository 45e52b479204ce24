"""Downloading over HTTP, with retries. Hub files come the same way, from addresses that its client gives."""

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from htpforge import __version__
from htpforge.errors import UserError
from htpforge.sources import hub
from htpforge.sources.receipt import sha256_of
from htpforge.sources.remote import Progress, Source

RETRY_DELAYS = (0.5, 2.0, 5.0)
TIMEOUT_SECONDS = 60


def download(source: Source, target: Path, progress: Progress) -> None:
    """Write the source's file or folder at `target`, and check it against its sha256."""
    if not source.url.startswith("hf://"):
        download_file(source.url, target, progress)
    else:
        files = hub.list_files(source.url, source.pin if source.is_commit else "main")
        if not source.is_commit and list(files) != [""]:
            raise UserError(f"{source.label}: a sha256 cannot pin a folder.", "Pin it with a revision.")
        for relative, url in files.items():
            download_file(url, target / relative, progress, hub.headers())
    if not source.is_commit and (found := sha256_of(target)) != source.pin:
        raise UserError(
            f"{source.label}: the download's sha256 is {found}, but the pipeline pins {source.pin}.",
            "Check the URL. If the file was meant to change, pin the new hash.",
        )


def download_file(
    url: str, target: Path, progress: Progress, headers: Mapping[str, str] | None = None
) -> None:
    label = url.partition("?")[0]
    request = urllib.request.Request(quote(url, safe="%/:=&?~+!$,;'@()*[]"))
    request.add_header("User-Agent", f"htpforge/{__version__}")
    for name, value in (headers or {}).items():
        request.add_unredirected_header(name, value)
    target.parent.mkdir(parents=True, exist_ok=True)
    for delay in (0, *RETRY_DELAYS):
        time.sleep(delay)
        try:
            return _stream(request, target, progress)
        except urllib.error.HTTPError as error:
            cause = f"the server answered {error.code} {error.reason}"
            if error.code < 500 and error.code not in (408, 429):
                raise UserError(f"{label}: {cause}.", "Check the URL, and that you may read it.") from None
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            cause = str(getattr(error, "reason", error))
    raise UserError(
        f"{label}: the download failed {len(RETRY_DELAYS) + 1} times: {cause}.",
        "Check the network and try again, or download the file yourself and give its path.",
    )


def _origin(request: urllib.request.Request) -> tuple[str, str]:
    """From the URL: behind a proxy, `request.host` is the proxy."""
    parts = urlsplit(request.full_url)
    return parts.scheme, parts.netloc.lower()


class _Redirects(urllib.request.HTTPRedirectHandler):
    """A token follows a redirect to the same scheme, host and port, and no other."""

    def redirect_request(self, request: urllib.request.Request, *answer: Any) -> Any:
        following = super().redirect_request(request, *answer)
        token = request.unredirected_hdrs.get("Authorization")
        if following and token and _origin(following) == _origin(request):
            following.add_unredirected_header("Authorization", token)
        return following


def _stream(request: urllib.request.Request, target: Path, progress: Progress) -> None:
    opener = urllib.request.build_opener(_Redirects)
    with opener.open(request, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
        total = response.length or 0
        while chunk := response.read(2**20):
            file.write(chunk)
            progress(f"downloading {target.name}", file.tell(), max(total, file.tell()))
        if file.tell() < total:
            raise ConnectionError(f"it ended after {file.tell():,} of {total:,} bytes")

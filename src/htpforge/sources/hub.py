"""Finding the files behind an hf:// URL."""

import os
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any

from htpforge.errors import UserError, did_you_mean
from htpforge.sources.remote import hub_parts


def list_files(url: str, revision: str) -> dict[str, str]:
    """The address of each file, by its path below the URL. A URL of one file gives the path ""."""
    repo, _, inner = hub_parts(url)
    info = _describe(url, revision)
    names = sorted(sibling.rfilename for sibling in info.siblings or ())
    chosen = [name for name in names if PurePosixPath(name).is_relative_to(inner) and _is_plain(name)]
    if not chosen:
        raise UserError(
            f"{url}: {repo} has no {inner!r} at revision {revision}.",
            did_you_mean(inner, names) or "Check the path.",
        )
    address = _client().hf_hub_url
    return {
        name.removeprefix(inner).lstrip("/"): address(filename=name, revision=info.sha, **_repository(repo))
        for name in chosen
    }


def commit_of(url: str) -> str:
    """The commit that the URL's branch or tag, or else `main`, stands at now."""
    return _describe(url, hub_parts(url)[1] or "main").sha


def headers() -> dict[str, str]:
    """The user's hub login, if there is one."""
    token = _client().get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


def _is_plain(name: str) -> bool:
    return not name.startswith("/") and not any(part.startswith(".") for part in name.split("/"))


def _repository(repo: str) -> dict[str, str]:
    is_dataset = repo.count("/") == 2
    return {
        "repo_id": repo.split("/", 1)[1] if is_dataset else repo,
        "repo_type": "dataset" if is_dataset else "model",
    }


def _describe(url: str, revision: str) -> Any:
    client = _client()
    try:
        return client.HfApi().repo_info(revision=revision, timeout=60, **_repository(hub_parts(url)[0]))
    except Exception as error:  # The client's errors have no common base: they vary with its HTTP library.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{url}: the hub gave no file list for revision {revision}: {cause}",
            "Check the name, the revision and the network. For a private repository, set HF_TOKEN.",
        ) from None


def _client() -> ModuleType:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Or the client makes requests of its own.
    try:
        import huggingface_hub
    except ImportError:
        raise UserError(
            "hf:// inputs need the package huggingface_hub.", "Install htpforge with its `hub` extra."
        ) from None
    return huggingface_hub

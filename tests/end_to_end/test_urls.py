"""A Paddle model from a URL, as PaddleOCR publishes them: a .tar, or a whole hub repository."""

import functools
import hashlib
import http.server
import importlib.util
import json
import shutil
import threading
from pathlib import Path

import pytest

from support import REPO, require
from support.repo import new_repo

MODEL = REPO / "examples/rotation/model"
COMMIT = "ab" * 20
PIPELINE = "version: 1\nstages:\n  convert: {{uses: paddle_to_onnx, inputs: {{model: '{url}'}}}}\n"


def publish_tar(site, address):
    archive = Path(shutil.make_archive(site / "rotation_infer", "tar", MODEL.parent, MODEL.name))
    return f"{address}/{archive.name}#sha256={hashlib.sha256(archive.read_bytes()).hexdigest()}"


def publish_repository(site, address):
    """The two kinds of address that the hub's client asks for."""
    require(importlib.util.find_spec("huggingface_hub"), "install htpforge[hub]")
    shutil.copytree(MODEL, site / "owner/rotation/resolve" / COMMIT)
    listing = site / "api/models/owner/rotation/revision" / COMMIT
    listing.parent.mkdir(parents=True)
    siblings = [{"rfilename": path.name} for path in MODEL.iterdir()]
    listing.write_text(json.dumps({"id": "owner/rotation", "sha": COMMIT, "siblings": siblings}))
    return f"hf://owner/rotation@{COMMIT}"


@pytest.mark.slow
@pytest.mark.parametrize("publish", [publish_tar, publish_repository])
def test_a_model_is_fetched_once_and_then_builds_offline(publish, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": ""}
        repo = new_repo(tmp_path / "repo", PIPELINE.format(url=publish(tmp_path / "site", address)))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            repo.doit(env=env)
        finally:
            server.shutdown()

    repo.doit("--always-execute", env=env)
    assert repo.tasks("ran") == {"convert"}
    local = new_repo(tmp_path / "local", PIPELINE.format(url=MODEL))
    local.doit()
    assert (
        repo.artifact("convert/model.onnx").read_bytes() == local.artifact("convert/model.onnx").read_bytes()
    )

import importlib.util
import itertools
import shutil

import pytest

from support import require
from support.repo import new_repo
from support.team import S3, Cluster, fenced_environment

CHAIN = """
first:
  inputs: {text: text.txt}
  outputs: {out: first.txt}
  run: tr a-z A-Z < ${inputs.text} > ${outputs.out}
second:
  inputs: {text: {stage: first}}
  outputs: {out: parts}
  run: mkdir ${outputs.out}; cp ${inputs.text} ${outputs.out}/a; echo second > ${outputs.out}/b
last:
  inputs: {parts: {stage: second}}
  outputs: {out: last.txt}
  run: cat ${inputs.parts}/a ${inputs.parts}/b > ${outputs.out}
"""


@pytest.fixture(scope="session")
def fence(tmp_path_factory):
    """The environment of every process under test. None of them may try an address outside loopback."""
    folder = tmp_path_factory.mktemp("fence")
    yield fenced_environment(folder)
    assert not (folder / "strays").exists(), (folder / "strays").read_text()


@pytest.fixture
def cache(tmp_path):
    require(importlib.util.find_spec("fsspec"), "install htpforge[remote]")
    return tmp_path / "cache"


@pytest.fixture
def checkout(tmp_path, cache, fence):
    """Makes one more checkout of a small pipeline. All of them share `cache`."""
    serial = itertools.count()

    def make(stages=CHAIN, top="", **env):
        repo = new_repo(
            tmp_path / f"checkout{next(serial)}", **fence | {"HTPFORGE_REMOTE_CACHE": str(cache)} | env
        )
        repo.write("text.txt", "hello\n")
        repo.pipeline(stages, top)
        return repo

    return make


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    require(shutil.which("weed"), "put SeaweedFS's weed on PATH (conda-forge has it as seaweedfs)")
    require(importlib.util.find_spec("s3fs"), "install htpforge[remote]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = S3(tmp_path_factory.mktemp("s3") / "server")
        try:
            server.wait_until(server.is_ready)
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def start_cluster(tmp_path_factory, fence):
    require(importlib.util.find_spec("distributed"), "install htpforge[farm]")
    started = []

    def start(*workers, protocol="tcp", **env):
        started.append(Cluster(tmp_path_factory.mktemp("cluster"), fence | env, protocol))
        started[-1].add(*workers)
        return started[-1]

    yield start
    for cluster in started:
        cluster.close()

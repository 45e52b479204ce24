"""The bundled example over a real S3 server. Whatever goes wrong, the release is that of a local build."""

import hashlib
import itertools
import json
import shutil

import pytest

from support import REPO
from support.repo import new_repo, wait_for
from support.team import SECRET_KEY, Relay

pytestmark = pytest.mark.slow

# On a worker, this waits in the middle of verify for as long as the test holds it.
METRIC = """
import os, pathlib, time

def metric(*_):
    if "HOLD" in os.environ:
        hold = pathlib.Path(os.environ["HOLD"])
        (hold.parent / "held").mkdir(exist_ok=True)
        (hold.parent / "held" / os.environ["WORKER"]).touch()
        while hold.exists():
            time.sleep(0.02)
    return 1.0
"""

PIPELINE = """
convert: {uses: paddle_to_onnx, inputs: {model: model}}
simplify: {uses: simplify, needs: [convert], with: {shapes: {x: [1, 3, 48, 48]}}}
samples: {uses: samples, needs: [simplify], inputs: {data: samples}, with: {limit: 8}}
calibrate: {uses: calibrate, needs: [simplify, samples], with: {recipe: fast}}
codegen: {uses: qnn_codegen, needs: [calibrate]}
compile: {uses: htp_compile, needs: [codegen], with: {soc: SM8650}}
verify: {uses: verify, needs: [compile], with: {min_sqnr_db: 5, limit: 2, metric: "metric.py:metric"}}
release: {uses: release, needs: [verify]}
"""


def example(root, **env):
    repo = new_repo(root, **env)
    for folder in ("model", "samples"):
        shutil.copytree(REPO / "examples/rotation" / folder, repo / folder)
    repo.write("metric.py", METRIC)
    repo.pipeline(PIPELINE)
    return repo


def release_of(repo):
    found = {name: data for name, data in repo.artifacts().items() if name.startswith("release/")}
    assert len(found) == 3
    return {name: hashlib.sha256(data).hexdigest() for name, data in found.items()}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    repo = example(tmp_path_factory.mktemp("local"))
    repo.doit()
    return repo


@pytest.fixture
def prefix(tmp_path):
    return f"team/{tmp_path.name}"


@pytest.fixture
def clone(tmp_path, prefix, s3, fence):
    serial = itertools.count()
    env = fence | {"HTPFORGE_REMOTE_CACHE": f"s3://{prefix}", "AWS_ENDPOINT_URL": s3.endpoint}
    return lambda **more: example(tmp_path / f"clone{next(serial)}", **env | more)


@pytest.fixture
def built(clone, local):
    """Makes a clone whose own store already has everything."""

    def make(**env):
        repo = clone(**env)
        shutil.copytree(local / ".htpforge", repo / ".htpforge")
        return repo

    return make


def assert_sound(s3, prefix):
    """Every blob has its hash, and every record its blobs."""
    files = s3.fs.cat(s3.fs.find(prefix))
    blobs = {path.rpartition("/")[2]: data for path, data in files.items() if "/blobs/" in path}
    assert all(hashlib.sha256(data).hexdigest() == name for name, data in blobs.items())
    records = [json.loads(data) for path, data in files.items() if "/records/" in path]
    assert all(ref.rstrip("/") in blobs for record in records for ref in record["outputs"].values())
    assert not any(SECRET_KEY.encode() in data for data in files.values())
    return len(records)


def test_a_worker_is_killed_in_mid_stage(clone, local, s3, start_cluster, tmp_path):
    (hold := tmp_path / "hold").touch()
    cluster = start_cluster("one", "two", AWS_ENDPOINT_URL=s3.endpoint, HOLD=str(hold))
    repo = clone(HTPFORGE_SCHEDULER=cluster.address)
    build = repo.start()
    wait_for(lambda: list(tmp_path.glob("held/*")) or build.poll() is not None)
    assert build.poll() is None, build.communicate()[0]
    victim = next(tmp_path.glob("held/*")).name
    cluster.workers[victim].kill()
    hold.unlink()
    output = repo.finish(build)
    cluster.close()
    assert output.count("warning") == 1
    assert f"Worker {victim} (tcp://" in output
    assert "was lost while it ran verify, which is retried." in output
    assert {path.name for path in tmp_path.glob("held/*")} == {"one", "two"}
    assert release_of(repo) == release_of(local)
    assert repo.read("pipeline.lock") == local.read("pipeline.lock")


def test_the_cache_is_cut_in_mid_upload(clone, built, local, s3, prefix):
    sizes = [len(data) for data in local.artifacts().values()]
    relay = Relay(s3.port, limit=sum(sizes) // 2)
    cut = built(AWS_ENDPOINT_URL=relay.endpoint)
    assert "warning: The shared cache s3://team/" in cut.doit()
    assert relay.was_cut
    assert assert_sound(s3, prefix) < 8
    later = clone()
    assert "warning" not in later.doit()
    assert release_of(cut) == release_of(later) == release_of(local)
    assert assert_sound(s3, prefix) == 9  # Eight tasks, and the measurement of verify.


def test_a_blob_is_corrupted(clone, built, local, s3, prefix):
    built().doit()
    name = release_of(local)["release/model.tar.gz"]
    path = f"{prefix}/blobs/{name[:2]}/{name}"
    s3.fs.pipe_file(path, s3.fs.cat_file(path)[::-1])
    repo = clone()
    assert "has a damaged or missing file of release" in repo.doit()
    assert [name for name, status in repo.last("status").items() if status == "ran"] == ["release"]
    assert release_of(repo) == release_of(local)
    assert assert_sound(s3, prefix) == 8


def test_two_writers_race(clone, local, s3, prefix):
    writers = [clone(), clone()]
    for repo, build in [(repo, repo.start()) for repo in writers]:
        assert "warning" not in repo.finish(build)
    assert assert_sound(s3, prefix) == 9  # Eight tasks, and the measurement of verify.
    reader = clone(HTPFORGE_REMOTE_CACHE_MODE="read-only")
    assert set(reader.build().values()) == {"restored"}
    assert {name.partition("/")[0] for name in reader.artifacts()} == {"compile", "verify", "release"}
    assert release_of(writers[0]) == release_of(writers[1]) == release_of(reader) == release_of(local)


def test_a_missing_bucket_is_made_and_a_wrong_secret_is_not_shown(checkout, s3):
    env = {"HTPFORGE_REMOTE_CACHE": "s3://new-bucket/cache", "AWS_ENDPOINT_URL": s3.endpoint}
    assert "warning" not in checkout(**env).doit()
    assert len(s3.fs.find("new-bucket/cache/records")) == 3
    output = checkout(**env, AWS_SECRET_ACCESS_KEY="the-wrong-secret").doit()
    assert output.count("warning: The shared cache s3://new-bucket/cache cannot be read") == 1
    assert "the-wrong-secret" not in output

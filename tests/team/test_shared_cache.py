import hashlib
import importlib.util
import json
import os
import shutil
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.team.secrets import public, scrub
from support import require
from support.team import HOST, stored

TASKS = ("first", "second", "last")
RAN, RESTORED, CURRENT = (dict.fromkeys(TASKS, status) for status in ("ran", "restored", "up-to-date"))
RESULT = "HELLO\nsecond\n"


def record_of(cache, stage):
    return next(path for path in stored(cache, "records") if json.loads(path.read_text())["stage"] == stage)


def test_a_fresh_checkout_runs_nothing_and_downloads_no_intermediate(checkout, cache):
    first, second = checkout(), checkout()
    assert first.build() == RAN
    assert second.build() == RESTORED
    assert second.artifacts() == {"last/last.txt": RESULT.encode()}
    assert len(stored(second / ".htpforge", "blobs")) == 1
    assert second.read("pipeline.lock") == first.read("pipeline.lock")
    assert str(cache) not in second.read("pipeline.lock")

    shutil.rmtree(cache)  # With nothing to do, it is not even asked.
    assert second.build("--locked") == CURRENT
    assert second.htpforge("status", "--check") == "3 up to date.\n"
    assert not cache.exists()


def test_an_intermediate_is_downloaded_when_it_is_named_or_a_stage_reads_it(checkout):
    checkout().build()
    repo = checkout()
    assert "3 would be restored" in repo.htpforge("status")
    repo.build()
    repo.replace("pipeline.yaml", "run: cat", "run: tac")
    assert repo.build() == {"first": "up-to-date", "second": "restored", "last": "ran"}
    assert not (repo / "artifacts/first").exists()
    assert repo.build("first") == {"first": "restored"}
    assert repo.read("artifacts/first/first.txt") == "HELLO\n"


def test_an_intermediate_that_stays_in_the_cache_leaves_no_stale_file(checkout):
    old, new = checkout(), checkout()
    old.build()
    for repo in (new, old):
        repo.write("text.txt", "other\n")
        repo.build()
    assert old.artifacts() == {"last/last.txt": b"OTHER\nsecond\n"}


def test_what_was_built_before_the_cache_was_set_up_is_uploaded(checkout, cache):
    repo = checkout()
    repo.build(env={"HTPFORGE_REMOTE_CACHE": "off", "HTPFORGE_SCHEDULER": "off"})
    assert not cache.exists()
    shutil.rmtree(repo / ".htpforge/blobs")  # As pruning does.
    assert repo.build() == CURRENT
    assert checkout().build() == RESTORED


def test_the_pipeline_can_name_a_read_only_cache_and_the_environment_overrides_it(checkout, cache):
    top = "remote_cache: {url: ../cache, mode: read-only}"
    assert checkout(top=top, HTPFORGE_REMOTE_CACHE="").build() == RAN
    assert not cache.exists()
    checkout(top=top, HTPFORGE_REMOTE_CACHE="", HTPFORGE_REMOTE_CACHE_MODE="read-write").build()
    assert checkout(top=top, HTPFORGE_REMOTE_CACHE="").build() == RESTORED
    assert checkout(top=top, HTPFORGE_REMOTE_CACHE="off").build() == RAN


def test_damaged_blobs_mean_a_warning_and_a_local_build_that_mends_them(checkout, cache):
    checkout().build()
    for blob in stored(cache, "blobs"):
        blob.write_bytes(blob.read_bytes()[::-1])
    repo = checkout()
    assert "has a damaged or missing file of last" in repo.doit()
    assert repo.last("status") == RAN
    assert repo.read("artifacts/last/last.txt") == RESULT
    assert all(hashlib.sha256(blob.read_bytes()).hexdigest() == blob.name for blob in stored(cache, "blobs"))


def test_a_lost_intermediate_that_comes_out_different_rebuilds_all_that_read_it(checkout, cache):
    stages = """
    random: {outputs: {out: n}, run: 'echo $$ > ${outputs.out}'}
    one: {inputs: {n: {stage: random}}, outputs: {out: n}, run: 'sed p ${inputs.n} > ${outputs.out}'}
    two: {inputs: {n: {stage: random}}, outputs: {out: n}, run: 'cp ${inputs.n} ${outputs.out}'}
    """
    first, second = checkout(stages), checkout(stages)
    first.build()
    name = hashlib.sha256((first / "artifacts/random/n").read_bytes()).hexdigest()
    (cache / "blobs" / name[:2] / name).unlink()
    assert set(second.build().values()) == {"ran"}
    assert (
        second.read("artifacts/one/n") == 2 * second.read("artifacts/two/n") != first.read("artifacts/one/n")
    )


@pytest.mark.parametrize("names", [["../../../outside"], ["{tmp}/outside"], ["a", "a/b"], ["x" * 300]])
def test_a_record_cannot_write_outside_its_folder(checkout, cache, tmp_path, names):
    checkout().build()
    record, content = record_of(cache, "last"), stored(cache, "blobs")[0].name
    listing = json.dumps({"version": 1, "files": {n.format(tmp=tmp_path): content for n in names}}).encode()
    name = hashlib.sha256(listing).hexdigest()
    (cache / "blobs" / name[:2]).mkdir(exist_ok=True)
    (cache / "blobs" / name[:2] / name).write_bytes(listing)
    record.write_text(json.dumps(json.loads(record.read_text()) | {"outputs": {"out": f"{name}/"}}))
    repo = checkout()
    assert "damaged" in repo.doit()
    assert repo.read("artifacts/last/last.txt") == RESULT
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize("outputs", [None, {"out": "../../text.txt"}, {"../out": "0" * 64}])
def test_a_damaged_record_is_a_miss_and_is_replaced(checkout, cache, outputs):
    checkout().build()
    record = record_of(cache, "last")
    sound = record.read_text()
    record.write_text(json.dumps(json.loads(sound) | {"outputs": outputs}) if outputs else sound[:30])
    assert checkout().doit().count("has a damaged record of last") == 1
    assert record.read_text() == sound


def test_no_record_goes_up_without_its_blobs(checkout, cache):
    cache.mkdir()
    (cache / "blobs").write_text("in the way")
    assert checkout().doit().count("cannot be written") == 1
    assert not stored(cache, "records")


def test_a_cache_that_never_answers_costs_one_timeout(checkout):
    with socket.create_server((HOST, 0)) as silent:
        url = f"ftp://alice:hunter2-pw@{HOST}:{silent.getsockname()[1]}/cache"
        repo = checkout(HTPFORGE_REMOTE_CACHE=url, HTPFORGE_REMOTE_CACHE_TIMEOUT="0.3")
        output = repo.doit()
    assert output.count("it is too slow") == 1
    assert repo.last("status") == RAN
    written = [path.read_text() for path in repo.root.rglob("*") if path.is_file()]
    assert not any("hunter2" in text for text in [output, *written])


def test_an_unknown_protocol_is_a_warning(checkout):
    repo = checkout(HTPFORGE_REMOTE_CACHE="s4://bucket/cache")
    assert "warning: The shared cache s4://bucket/cache cannot be read: Protocol not known" in repo.doit()


def test_a_forced_run_replaces_the_shared_result(checkout):
    stages = "random: {outputs: {out: n}, run: 'echo $$ > ${outputs.out}'}"
    checkout(stages).build()
    forced, later = checkout(stages), checkout(stages)
    assert forced.build("-a") == {"random": "ran"}
    later.build()
    assert later.artifacts() == forced.artifacts()


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"HTPFORGE_REMOTE_CACHE": "s3:///cache", "AWS_ENDPOINT_URL": f"http://{HOST}:1"}, "names no bucket"),
        ({"HTPFORGE_REMOTE_CACHE_MODE": "ro"}, "Use read-write or read-only."),
        ({"HTPFORGE_REMOTE_CACHE_TIMEOUT": "soon"}, "HTPFORGE_REMOTE_CACHE_TIMEOUT cannot be soon."),
        ({"HTPFORGE_SCHEDULER": f"{HOST}:1", "HTPFORGE_REMOTE_CACHE": ""}, "there is no shared cache"),
        ({"HTPFORGE_SCHEDULER": f"{HOST}:1", "HTPFORGE_REMOTE_CACHE_MODE": "read-only"}, "is read-only"),
    ],
)
def test_settings_that_cannot_work_are_refused(checkout, env, said):
    assert said in checkout(**env).doit(code=3)


def test_a_build_without_a_cache_loads_none_of_its_code(checkout):
    output = checkout(HTPFORGE_REMOTE_CACHE="").doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "htpforge.team.settings" in output
    assert not any(module in output for module in ("fsspec", "distributed", "htpforge.team.cache"))


@given(st.text("abcXYZ019+/=%:@", max_size=12).map("Pw{}9z".format), st.sampled_from(["s3", "sftp", "https"]))
def test_a_password_or_a_token_in_a_url_is_never_shown(secret, scheme):
    for url in (f"{scheme}://bob:{secret}@host/cache", f"{scheme}://host/cache?token={secret}"):
        assert secret not in public(url)
        assert secret not in scrub(f"cannot open {url}, nor {url.partition('://')[2]}", url)


@pytest.mark.parametrize(("disabled", "asks"), [(None, False), ("true", False), ("false", True)])
def test_s3_takes_an_instance_role_only_when_told_to(monkeypatch, disabled, asks):
    require(importlib.util.find_spec("s3fs"), "install htpforge[remote]")
    from htpforge.team.remote import _s3_options

    env = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    monkeypatch.setattr(os, "environ", env | ({"AWS_EC2_METADATA_DISABLED": disabled} if disabled else {}))
    providers = _s3_options({})["session"].get_component("credential_provider").providers
    assert ("iam-role" in [provider.METHOD for provider in providers]) == asks


def test_a_cache_behind_a_web_server_is_read(checkout, cache):
    require(importlib.util.find_spec("aiohttp"), "install htpforge[remote]")
    checkout().build()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=cache)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        repo = checkout(HTPFORGE_REMOTE_CACHE=f"http://127.0.0.1:{server.server_port}")
        assert repo.build() == RESTORED
        repo.replace("pipeline.yaml", "run: cat", "run: tac")
        assert "warning" not in repo.doit()
        server.shutdown()
    assert repo.last("status")["last"] == "ran"

"""A real scheduler and workers, with small stages and a cache in a folder."""

import signal
import subprocess

import pytest

from support.repo import is_alive, wait_for
from support.team import HOST, free_ports, stored

pytestmark = pytest.mark.slow

WHERE = "where: {outputs: {out: f}, run: 'echo $${WORKER:-home} > ${outputs.out}'}"

STAGE_FILE = """
from htpforge import Input, Output, stage
from helper import JOINER

FORMATS = {"extra": {"type": "string", "format": "path"}, "change": {"type": "string", "format": "function"}}

@stage(
    inputs={"data": Input(related=lambda path: [path.with_suffix(".more")])},
    outputs={"out": Output("out.txt")},
    options={"type": "object", "properties": FORMATS},
)
def mine(ctx):
    data = ctx.inputs["data"]
    files = [data, data.with_suffix(".more"), ctx.options["extra"] / "inner.txt"]
    print("joining")
    ctx.progress("joining", 1, 1)
    ctx.note("three files")
    ctx.outputs["out"].write_text(ctx.options["change"](JOINER.join(f.read_text() for f in files)))
"""


@pytest.fixture(scope="module")
def cluster(start_cluster):
    started = start_cluster("one", "two")
    yield started
    started.close()


@pytest.fixture
def on_farm(checkout, cluster):
    return lambda stages, top="": checkout(stages, top, HTPFORGE_SCHEDULER=cluster.address)


def test_a_bare_doit_keeps_both_workers_busy(on_farm, tmp_path):
    meet = f"cd {tmp_path}; touch $WORKER; until [ -e one -a -e two ]; do sleep 0.02; done"
    stages = f"""
    meet:
      outputs: {{out: f}}
      run: echo ${{matrix.n}} $WORKER > ${{outputs.out}}; {meet}
    home:
      local: true
      outputs: {{out: f}}
      run: echo $${{WORKER:-home}} > ${{outputs.out}}
    """
    repo = on_farm(stages, "matrix: {n: [1, 2]}")
    assert "warning" not in repo.doit()
    assert {text.split()[-1] for text in repo.artifacts().values()} == {b"one", b"two", b"home"}


def test_the_users_own_code_and_files_reach_a_worker(on_farm, tmp_path):
    (tmp_path / "data.txt").write_text("outside")
    (tmp_path / "data.more").write_text("related")
    (tmp_path / "change.py").write_text("def shout(text):\n    return text.upper()\n")
    repo = on_farm(f"""
    mine:
      uses: ./stages/mine.py
      inputs: {{data: {tmp_path}/data.txt}}
      with: {{extra: extras, change: "../change.py:shout"}}
    script:
      needs: [mine]
      env: [GREETING]
      outputs: {{out: f}}
      run: ./tools/show.sh > ${{outputs.out}}
    """)
    repo.write("stages/mine.py", STAGE_FILE)
    repo.write("stages/helper.py", "JOINER = '+'\n")
    repo.write("extras/inner.txt", "option")
    repo.write(
        "tools/show.sh", "#!/bin/sh\necho $GREETING $WORKER; cat artifacts/mine/out.txt", executable=True
    )
    output = repo.doit(env={"GREETING": "hi"})
    assert "warning" not in output
    assert "three files" in output
    assert repo.read("artifacts/script/f") in [f"hi {w}\nOUTSIDE+RELATED+OPTION" for w in ("one", "two")]
    assert repo.read(".htpforge/logs/mine.log").startswith("joining\n")

    repo.write("stages/helper.py", "JOINER = '-'\n")
    repo.doit("mine")
    assert repo.read("artifacts/mine/out.txt") == "OUTSIDE-RELATED-OPTION"


def test_a_failure_comes_back_as_from_a_local_stage_and_stops_the_waiting_tasks(on_farm):
    repo = on_farm("bad: {run: 'echo trouble ${matrix.n}; exit 7'}", "matrix: {n: [1, 2, 3, 4, 5]}")
    output = repo.doit(code=1)
    assert "  | trouble " in output
    assert "pipeline.yaml:4: bad:" in output
    assert "the command failed with exit code 7.\nIt ran on worker " in output
    assert list(repo.last("status").values()).count("blocked") >= 3
    assert set(repo.build("--continue", code=1).values()) == {"failed"}


def test_a_timeout_holds_on_a_worker(on_farm):
    assert "slow: the command timed out after 0.2 s." in on_farm("slow: {run: sleep 99, timeout: 0.2}").doit(
        code=1
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stage_does_not_outlive_its_build(on_farm, tmp_path, number):
    repo = on_farm(f"slow: {{run: 'cd {tmp_path}; echo $$ > pid; mv pid started; sleep 1000'}}")
    build = repo.start()
    wait_for((tmp_path / "started").exists)
    build.send_signal(number)
    assert "Traceback" not in build.communicate()[0]
    wait_for(lambda: not is_alive(int((tmp_path / "started").read_text())))


def test_a_damaged_input_is_uploaded_again(on_farm, cache):
    repo = on_farm(
        "copy: {inputs: {f: text.txt}, outputs: {out: f}, run: 'wc -c ${inputs.f} > ${outputs.out}'}"
    )
    repo.write("text.txt", "no worker has seen this")
    other = on_farm("copy: {inputs: {f: text.txt}, outputs: {out: f}, run: 'cp ${inputs.f} ${outputs.out}'}")
    other.write("text.txt", repo.read("text.txt"))
    other.doit(env={"HTPFORGE_SCHEDULER": "off"})
    stored(cache, "blobs")[0].write_text(repo.read("text.txt").upper())
    assert "has a damaged input of copy. It is uploaded again." in repo.doit()
    assert repo.read("artifacts/copy/f") == "23 text.txt\n"


def test_a_worker_with_another_toolchain_is_refused_by_name(checkout, start_cluster, fence, tmp_path):
    stage = """
    import os
    from htpforge import Output, stage

    @stage(outputs={"out": Output("f")}, packages=["jinja2"], tools=lambda _: {"sdk": os.environ["SDK"]})
    def where(ctx):
        ctx.outputs["out"].write_text(os.environ["WORKER"])
    """
    (tmp_path / "old/jinja2-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/jinja2-0.1.dist-info/METADATA").write_text("Name: jinja2\nVersion: 0.1\n")
    cluster = start_cluster()
    cluster.add("old-package", SDK="2", PYTHONPATH=f"{tmp_path}/old:{fence['PYTHONPATH']}")
    cluster.add("old-sdk", SDK="1")
    repo = checkout("where: {uses: ./where.py}", HTPFORGE_SCHEDULER=cluster.address, SDK="2")
    repo.write("where.py", stage)
    error = repo.doit(code=1).partition("pipeline.yaml:3: where: no worker has its toolchain:")[2]
    lines = {line.split()[0]: line for line in error.splitlines() if line}
    assert "its jinja2 is 0.1, not 3." in lines["old-package"]
    assert "its sdk is 1, not 2" in lines["old-sdk"]

    repo.doit(env={"SDK": "1"})
    assert repo.read("artifacts/where/f") == "old-sdk"

    repo.write("bin/only-here", "#!/bin/sh\n", executable=True)
    repo.pipeline("tool: {run: only-here}")
    assert "it lacks only-here" in repo.doit(code=1, env={"PATH": f"{repo / 'bin'}:/usr/bin:/bin"})
    cluster.close()


def test_a_stage_that_kills_every_worker_fails_after_three(checkout, start_cluster):
    cluster = start_cluster()
    cluster.add("phoenix", nanny=True)
    worker = "$(awk '/^PPid/ {print $2}' /proc/$PPID/status)"  # The parent of the process that watches it.
    repo = checkout(f'fatal:\n  run: |\n    [ "$WORKER" ]\n    kill -9 {worker}; sleep 1000')
    patient = {"HTPFORGE_SCHEDULER": cluster.address, "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "100s"}
    output = repo.doit(code=1, env=patient)
    cluster.close()
    assert "fatal: each worker that ran it was lost: phoenix (" in output


def test_without_a_scheduler_the_build_goes_on_here(checkout):
    address = f"tcp://{HOST}:{free_ports(1)[0]}"
    repo = checkout(WHERE, HTPFORGE_SCHEDULER=address, DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="1s")
    output = repo.doit()
    assert f"warning: The scheduler {address} cannot be reached" in output
    assert "Traceback" not in output
    assert repo.read("artifacts/where/f") == "home\n"


def test_a_farm_works_over_tls_and_a_build_outlives_its_scheduler(checkout, start_cluster, tmp_path):
    key, certificate = tmp_path / "farm.key", tmp_path / "farm.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=farm"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate, "TIMEOUTS__CONNECT": "10s"}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        tls |= {f"TLS__{role}__CERT": certificate, f"TLS__{role}__KEY": key}
    env = {f"DASK_DISTRIBUTED__COMM__{name}": str(value) for name, value in tls.items()}
    cluster = start_cluster("secure", protocol="tls", **env)
    assert cluster.address.startswith("tls://")
    hold = f"hold: {{needs: [where], run: 'if [ \"$WORKER\" ]; then touch {tmp_path}/held; sleep 1000; fi'}}"
    repo = checkout(f"{WHERE}\n{hold}", HTPFORGE_SCHEDULER=cluster.address, **env)
    build = repo.start()
    wait_for(lambda: (tmp_path / "held").exists() or build.poll() is not None)
    cluster.close()
    output = repo.finish(build)
    assert "was lost. Building on this machine." in output
    assert "Traceback" not in output
    assert repo.read("artifacts/where/f") == "secure\n"


def test_a_worker_is_sent_what_a_task_turns_out_to_read_and_nothing_else(on_farm, cache):
    repo = on_farm("gen: {outputs: {out: f}, run: 'cd tools && python gen.py > ${outputs.out}'}")
    script = """
    import os, words
    extra = open("../optional").read() if os.path.exists("../optional") else ""
    print(words.WORD, extra, sorted(os.listdir("../data")), os.environ["WORKER"] in ("one", "two"))
    """
    files = {"real/gen.py": script, "real/words.py": "WORD = 'old'", "optional": "1", "data/a": "unread"}
    for name, text in files.items():
        repo.write(name, text)
    (repo / "tools").symlink_to("real")
    assert "warning" not in repo.doit()
    assert repo.read("artifacts/gen/f") == "old 1 ['a'] True\n"
    assert not any(blob.read_bytes() == b"unread" for blob in stored(cache, "blobs"))
    assert repo.build() == {"gen": "up-to-date"}
    repo.sneak("real/words.py", "WORD = 'new'")
    repo.doit()
    assert repo.read("artifacts/gen/f").startswith("new")


def test_a_warning_comes_back_from_a_worker_and_from_the_cache(on_farm):
    stage = "from htpforge import stage\n@stage(outputs={})\ndef careful(ctx): ctx.warn('Mind the gap.')"
    for status in ("ran", "restored"):
        repo = on_farm("careful: {uses: ./mine.py}")
        repo.write("mine.py", stage)
        assert "warning: careful: Mind the gap." in repo.doit()
        assert repo.last("status")["careful"] in (status, "up-to-date")

"""However a build ends, finished work is kept, and no partial file or process is left."""

import os
import resource
import signal
from pathlib import Path

import pytest

from support.repo import HOLD, is_alive, new_repo, wait_for

SLOW = f"""
quick:
  outputs: {{o: quick.txt}}
  run: echo quick > ${{outputs.o}}
slow:
  inputs: {{i: {{stage: quick}}}}
  outputs: {{o: slow.txt}}
  run: |
    echo . >> "${{vars.runs}}"
    echo half > ${{outputs.o}}
    setsid sleep 600 & echo $! > escaped
    {HOLD}
    echo whole >> ${{outputs.o}}
"""
VARS = "vars: {runs: runs}"


def wait_for_line(process, text):
    assert any(text in line for line in process.stdout)


@pytest.mark.parametrize("words", [(), ("-n", "2")], ids=["serial", "parallel"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_killed_build_keeps_finished_stages_and_leaves_nothing_else(repo, number, words):
    repo.pipeline(SLOW, VARS)
    process, stage = repo.start_held(*words)
    os.killpg(process.pid, number)
    output = repo.finish(process, code=-9 if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in output
    assert not is_alive(stage)
    assert not is_alive(int(repo.read("escaped")))
    assert repo.artifacts() == {"quick/quick.txt": b"quick\n"}
    if number != signal.SIGKILL:
        assert repo.last("reason") == {"quick": "never built", "slow": "interrupted"}
    repo.hold.unlink()
    assert repo.build() == {"quick": "up-to-date", "slow": "ran"}
    assert repo.read("artifacts/slow/slow.txt") == "half\nwhole\n"
    assert not is_alive(int(repo.read("escaped")))
    assert not [*(repo / ".htpforge/tmp").iterdir(), *(repo / ".htpforge/locks").iterdir()]


@pytest.mark.parametrize("victim", ["stage", "server"])
def test_a_killed_worker_is_one_failed_task(repo, victim):
    repo.pipeline(SLOW.replace("setsid ", ""), VARS)
    process, stage = repo.start_held("-n", "2")
    server = int(Path(f"/proc/{stage}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(stage if victim == "stage" else server, signal.SIGKILL)
    assert "was killed" in repo.finish(process, code=1)
    assert repo.last("status") == {"quick": "ran", "slow": "failed"}
    wait_for(lambda: not is_alive(stage) and not is_alive(int(repo.read("escaped"))))


def test_each_kind_of_failure_is_explained_and_leaves_no_output(repo):
    repo.write(
        "stages.py",
        """
        import ctypes
        from htpforge import Output, stage

        @stage(outputs={"o": Output("o")})
        def crash(ctx):
            ctx.outputs["o"].write_text("half")
            ctypes.string_at(0)

        @stage(outputs={"o": Output("o")})
        def bug(ctx):
            return {}["missing"]
        """,
    )
    repo.pipeline("""
        crash: {uses: 'stages.py:crash'}
        bug: {uses: 'stages.py:bug'}
        late: {timeout: 0.2, outputs: {o: o}, run: 'echo half > ${outputs.o}; sleep 600'}
        lazy: {outputs: {o: o.txt}, run: 'true'}
        noisy: {run: 'seq 1000 1100; false; echo unreached'}
        lost: {inputs: {model: stage.py}, run: 'true'}
        tool: {tools: [no-such-tool], run: 'true'}
        after: {needs: [late], run: 'true'}
        fine: {run: 'true'}
    """)
    output = repo.doit("--continue", code=1, traceback=True)
    for text in [
        "pipeline.yaml:3: crash: the stage was killed by SIGSEGV",
        "pipeline.yaml:4: bug: the stage raised KeyError: 'missing' (stages.py:12).",
        "pipeline.yaml:5: late: the command timed out after 0.2 s.",
        "pipeline.yaml:6: lazy: its output o (o.txt) was not written.",
        "  | 1100\npipeline.yaml:7: noisy: the command failed with exit code 1.",
        "pipeline.yaml:8: lost: stage.py does not exist.\nDid you mean stages.py?",
        "pipeline.yaml:9: tool: the tool no-such-tool is neither on PATH nor a file.",
        "The end of .htpforge/logs/noisy.log:",
    ]:
        assert text in output
    assert "| 1000" not in output
    assert repo.read(".htpforge/logs/noisy.log").startswith("1000\n")
    assert repo.last("reason")["after"] == "late failed"
    assert [repo.last("status")[name] for name in ("late", "after", "fine")] == ["failed", "blocked", "ran"]
    assert repo.artifacts() == {}


def test_running_out_of_space_in_a_stage_or_a_restore_keeps_the_earlier_artifact(repo):
    def full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    repo.pipeline("big: {outputs: {o: o}, run: 'head -c ${vars.n} /dev/zero > ${outputs.o}'}", "vars: {n: 3}")
    repo.doit()
    repo.doit("n=300000", code=1, preexec_fn=full_disk)
    assert repo.artifacts() == {"big/o": bytes(3)}
    assert repo.build("n=300000") == {"big": "ran"}
    repo.doit()
    assert "pipeline.yaml:4: big: File too large." in repo.doit("n=300000", code=1, preexec_fn=full_disk)
    assert repo.artifacts() == {"big/o": bytes(3)}


def test_a_failed_gate_takes_the_old_release_away_but_keeps_intermediates(repo):
    repo.write(
        "stages.py",
        """
        from htpforge import Input, Output, UserError, stage

        @stage(inputs={"source": Input()}, outputs={"o": Output("o", "binary")})
        def make(ctx):
            ctx.outputs["o"].write_text(ctx.inputs["source"].read_text())

        @stage(inputs={"binary": Input("binary")}, outputs={"o": Output("o", "proof")}, gate=True)
        def gate(ctx):
            if ctx.inputs["binary"].read_text() == "bad":
                raise UserError(f"{ctx.inputs['binary']} is bad.")
            ctx.outputs["o"].write_text("passed")
        """,
    )
    repo.pipeline("""
        make: {uses: 'stages.py:make', inputs: {source: in.txt}}
        gate: {uses: 'stages.py:gate', needs: [make]}
        release: {needs: [gate], outputs: {o: o}, run: 'cp artifacts/make/o ${outputs.o}'}
    """)
    repo.write("in.txt", "good")
    repo.doit()
    repo.write("in.txt", "bad")
    assert "pipeline.yaml:4: gate: artifacts/make/o is bad." in repo.doit("gate", code=1)
    assert repo.artifacts() == {"make/o": b"bad"}
    assert repo.build(code=1) == {"make": "up-to-date", "gate": "failed", "release": "blocked"}
    repo.write("in.txt", "good")
    assert set(repo.build().values()) == {"restored"}
    (repo / "in.txt").unlink()
    repo.doit(code=1)
    assert repo.artifacts() == {"make/o": b"good", "gate/o": b"passed", "release/o": b"good"}


def test_a_command_that_says_no_is_a_failed_gate_but_one_that_crashes_is_not(repo):
    repo.pipeline(
        """
        check: {outputs: {o: o}, run: 'eval ${vars.step}; echo ok > ${outputs.o}'}
        ship: {inputs: {i: {stage: check}}, outputs: {o: o}, run: 'cp ${inputs.i} ${outputs.o}'}
        """,
        "vars: {step: 'true'}",
    )
    repo.doit()
    repo.doit("step=kill -SEGV $$", code=1)
    assert sorted(repo.artifacts()) == ["check/o", "ship/o"]
    assert "Removed, as no longer current: artifacts/ship." in repo.doit("step=false", code=1)
    assert sorted(repo.artifacts()) == ["check/o"]


def test_two_doits_in_one_repo_do_the_work_once(repo):
    repo.pipeline(SLOW, VARS)
    first, _ = repo.start_held()
    second = repo.start()
    wait_for_line(second, "Waiting for another doit")
    repo.hold.unlink()
    repo.finish(first)
    repo.finish(second)
    assert repo.read("runs") == ".\n"


@pytest.mark.parametrize("killed", [False, True])
def test_two_repos_on_one_store_do_the_work_once_unless_the_first_dies(tmp_path, killed):
    one, two = (new_repo(tmp_path / name, HTPFORGE_CACHE_DIR=str(tmp_path / "store")) for name in "ab")
    for repo in (one, two):
        repo.pipeline(SLOW, "vars: {runs: ../runs}")
    first, _ = one.start_held()
    second = two.start()
    wait_for_line(second, "waiting   slow")
    if killed:
        first.kill()
    else:
        one.hold.unlink()
    one.finish(first, code=-9 if killed else 0)
    two.finish(second)
    assert two.last("status") == {"quick": "restored", "slow": "ran" if killed else "restored"}
    assert (tmp_path / "runs").read_text() == ".\n" * (1 + killed)

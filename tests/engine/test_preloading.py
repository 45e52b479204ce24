"""What fork servers import ahead of time changes nothing but the time."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import htpforge.schemas
import htpforge.stages
from htpforge.engine.execute.client import STAGE_ENVIRONMENT
from htpforge.engine.execute.prestart import is_worth_it, likely_modules
from support.repo import is_alive, wait_for

STAGES = """
import os, pathlib, sys, time
from htpforge import Output, stage

@stage(outputs={"o": Output("o")})
def look(ctx):
    ctx.outputs["o"].write_text(" ".join(sorted({"numpy", "onnx", "onnxruntime"} & set(sys.modules))))
    pathlib.Path("pid").write_text(str(os.getpid()))
    os.rename("pid", "started")
    while os.path.exists(os.getcwd() + ".hold"):
        time.sleep(0.02)
"""
HINT = "# uses: simplify"  # Enough for a fork server to be started ahead of the plan.


@pytest.fixture
def looking(repo):
    repo.write("plain.py", STAGES)
    repo.write("model.py", STAGES + "    import numpy, onnx\n")
    return repo


def servers_in(folder):
    """Without the processes that they have forked."""
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink() == folder and b".forkserver" in (
                process / "cmdline"
            ).read_bytes():
                parents[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
    return [pid for pid, parent in parents.items() if parent not in parents]


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | STAGE_ENVIRONMENT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_no_preloaded_library_starts_a_thread_which_a_fork_would_lose():
    assert run_python("""if True:
        import os, sys
        from htpforge.engine.execute.preload import needed_soon, preload
        for module in needed_soon(["onnx"]):
            preload(module)
        print("onnxruntime" in sys.modules, len(os.listdir("/proc/self/task")), needed_soon(["onnx"]))
    """) == ["True", "1", "[]"]


def test_the_built_in_stages_load_ahead_without_a_thread_or_sympy():
    assert run_python("""if True:
        import os, sys
        from htpforge.engine.execute.ahead import Ahead
        from htpforge.pipeline.stage_types import built_in_types, module_of
        ahead = Ahead([module_of(name)[0] for name in sorted(built_in_types(), key="simplify".__ne__)])
        while ahead.step():
            pass
        print("htpforge.quant.calibrate" in sys.modules, "sympy" in sys.modules)
        print(len(os.listdir("/proc/self/task")))
    """) == ["True", "False", "1"]


def test_a_stage_whose_turn_has_come_is_loaded_at_once_and_the_others_later():
    assert run_python("""if True:
        import sys
        from htpforge.engine.execute.ahead import Ahead
        ahead = Ahead(stages := ["htpforge.stages.paddle_to_onnx", "htpforge.stages.samples"])
        ahead.finish(stages[1])
        print(*(name in sys.modules for name in ("htpforge.samples.collect", "onnxruntime", stages[0])))
        while ahead.step():
            pass
        print(*(name.rpartition(".")[2] for name in sys.modules if name in stages))
    """) == ["True", "False", "False", "samples", "paddle_to_onnx"]


def test_code_that_was_loaded_ahead_is_dropped_once_a_file_of_it_changes(tmp_path):
    for package in (htpforge, htpforge.stages, htpforge.schemas):
        target = tmp_path.joinpath(*package.__name__.split("."))
        shutil.copytree(
            package.__path__[0], target, ignore=shutil.ignore_patterns("*.pyc"), dirs_exist_ok=True
        )
    assert run_python(f"""if True:
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from htpforge.engine.execute.ahead import Ahead
        ahead = Ahead(["htpforge.stages.simplify"])
        while ahead.step():
            pass
        file = sys.modules["htpforge.runtime"].__file__
        assert file.startswith(sys.path[0])
        ahead.check([file])
        print("htpforge.runtime" in sys.modules)
        with open(file, "a") as source:
            source.write("EDITED = 1")
        ahead.check([file])
        from htpforge import runtime
        print(runtime.EDITED)
    """) == ["True", "1"]


def test_nothing_of_ours_loads_ahead_beside_a_users_python():
    text = b"a: {uses: simplify}\nb: {uses: samples}\nc: {uses: simplify}\n"
    assert likely_modules(text) == ["htpforge.stages.simplify", "htpforge.stages.samples"]
    assert likely_modules(text + b"d: {uses: plugin}") == []
    assert likely_modules(text + b"d: {uses: samples, with: {preprocess: 'mine.py:f'}}") == []


def test_a_command_does_not_inherit_the_servers_allocator_settings(repo, monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    repo.pipeline("a: {run: 'env > ${outputs.o}', outputs: {o: o}}")
    repo.doit()
    assert "GLIBC_TUNABLES" not in repo.read("artifacts/a/o")


def test_sympy_is_left_unloaded_until_onnx_ir_computes_with_a_free_size():
    assert run_python("""if True:
        import sys
        from htpforge.engine.execute.preload import preload
        preload("onnx_ir")
        ir = sys.modules["onnx_ir"]
        size = ir.Shape(["n", 3])[0]
        print(any(name.startswith("sympy") for name in sys.modules))
        print((size * 2 + 1).evaluate({"n": 3}))
        import sympy
        print(type(sympy).__name__)
    """) == ["False", "7", "module"]


def test_only_a_pipeline_with_a_built_in_stage_gets_a_prestarted_server():
    assert is_worth_it(b"a:\n  uses: simplify")
    assert is_worth_it(b'{"uses": "paddle_to_onnx"}')
    assert not is_worth_it(b"samples: {run: cp a b}\nverify: {uses: ./stages/mine.py}")


def test_the_early_server_runs_the_first_model_stage_and_shares_the_repos_lock(looking):
    looking.pipeline("look: {uses: model.py}", HINT)
    process, stage = looking.start_held()
    (server,) = set(servers_in(looking.root)) - {stage}
    os.kill(server, signal.SIGSTOP)
    folder = os.open(looking.root, os.O_RDONLY)
    try:
        process.kill()
        process.wait()
        with pytest.raises(BlockingIOError):  # No other build may start until the stage has been killed.
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(folder)
        os.kill(server, signal.SIGCONT)
    looking.finish(process, code=-9)
    wait_for(lambda: not is_alive(stage) and not is_alive(server))


def test_a_stage_that_needs_no_library_does_not_get_the_early_server(looking):
    looking.pipeline("look: {uses: plain.py}", HINT)
    process, stage = looking.start_held()
    assert len(set(servers_in(looking.root)) - {stage}) == 2
    looking.hold.unlink()
    looking.finish(process)
    assert looking.read("artifacts/look/o") == ""
    assert not servers_in(looking.root)


@pytest.mark.parametrize(
    ("top", "words", "code"), [("", (), 0), ("bad: 1", (), 3), ("", ("no-such-task",), 3)], ids=str
)
def test_an_early_server_with_nothing_to_run_does_not_outlive_the_build(looking, top, words, code):
    looking.pipeline("look: {uses: model.py}")
    looking.doit()
    looking.pipeline("look: {uses: model.py}", f"{HINT}\n{top}")
    process = looking.start(*words, stdout=subprocess.DEVNULL)  # A pipe would wait for the fork server too.
    assert process.wait() == code
    assert not servers_in(looking.root)


def test_a_model_stage_still_times_out(looking):
    looking.pipeline("look: {uses: model.py, timeout: 0.01}", HINT)
    looking.hold.touch()
    assert "the stage timed out after 0.01 s" in looking.doit(code=1)
    assert not servers_in(looking.root)


def test_freed_memory_is_reused_without_new_page_faults():
    code = """if True:
        import resource
        from htpforge.allocator import keep_freed_memory
        keep_freed_memory()
        def work():
            return len([bytearray(1 << 20) for _ in range(16)])
        work()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(8):
            work()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    (faults,) = run_python(code)
    assert int(faults) < 256  # The pages of one block


def test_memory_that_is_left_behind_is_held_by_one_process_of_the_group_which_ends_by_itself():
    holder, is_in_group = run_python("""if True:
        import os
        from htpforge.engine.execute.ending import leave_memory_behind
        leave_memory_behind()
        (holder,) = open(f"/proc/self/task/{os.getpid()}/children").read().split()
        print(holder, os.getpgid(int(holder)) == os.getpgid(0), flush=True)
        os._exit(0)
    """)
    assert is_in_group == "True"
    wait_for(lambda: not is_alive(holder))


def test_a_heap_that_is_faulted_in_ahead_has_its_blocks_in_the_same_places():
    code = """if True:
        import ctypes, resource
        from htpforge.allocator import keep_freed_memory, reserve_heap
        libc = ctypes.CDLL(None)
        libc.sbrk.restype = ctypes.c_size_t
        keep_freed_memory()
        reserve_heap(fault_in=%d)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        block = ctypes.create_string_buffer(16 << 20)
        print(libc.sbrk(0) - ctypes.addressof(block))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    (late_place, _), (early_place, faults) = run_python(code % 0), run_python(code % 1)
    assert late_place == early_place
    assert int(faults) < 512  # Of its 4,096 pages

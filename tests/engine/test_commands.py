"""What doit and the commands around it do and print."""

import contextlib
import json
import os
import pty

import pytest

MATRIX = """
make:
  outputs: {o: o.txt}
  run: echo ${matrix.width} ${vars.mark} > ${outputs.o}
build:
  inputs: {i: {stage: make}}
  outputs: {o: o.txt}
  run: echo . >> runs; cat ${inputs.i} > ${outputs.o}; echo ${matrix.soc.arch} >> ${outputs.o}
pack:
  gather: [width, soc]
  inputs: {all: {stage: build}}
  outputs: {o: all.txt}
  run: cat ${inputs.all} > ${outputs.o}
"""
TOP = """
vars: {mark: a}
matrix:
  width: [1, 2]
  soc: [{name: X, arch: v1}, {name: Y, arch: v1}]
  exclude: [{width: 2, soc: Y}]
"""


@pytest.fixture
def matrix(repo):
    repo.pipeline(MATRIX, TOP)
    return repo


def test_a_matrix_builds_in_parallel_and_equal_keys_run_once(matrix):
    output = matrix.doit("-n", "3")
    assert matrix.read("artifacts/pack/all.txt") == "1 a\nv1\n1 a\nv1\n2 a\nv1\n"
    assert matrix.read("artifacts/build/1-Y/o.txt") == "1 a\nv1\n"
    assert matrix.read("runs") == ".\n" * 2
    assert "artifacts/pack/all.txt" in output
    assert "5 ran, 1 restored in" in output
    assert "\x1b" not in output


def test_tasks_are_listed_selected_and_cleaned(matrix):
    assert list(matrix.build("build:2-X")) == ["make:2", "build:2-X"]
    listed = [line.split()[:2] for line in matrix.doit("list", "--all", "--status").splitlines()]
    assert [name for status, name in listed if status == "U"] == ["build:2-X", "make:2"]
    assert len(listed) == 8
    assert list(matrix.build("*-Y")) == ["make:1", "build:1-Y"]
    assert "Did you mean build?" in matrix.doit("biuld", code=3)
    matrix.doit("clean", "build")
    assert sorted(matrix.artifacts()) == ["make/1/o.txt", "make/2/o.txt"]


def test_status_foresees_a_build_and_changes_nothing(matrix):
    matrix.doit()
    assert matrix.htpforge("status", "--check") == "6 up to date.\n"
    before = matrix.artifacts()
    (matrix / "artifacts/pack/all.txt").unlink()
    assert "  pack: artifacts/pack/all.txt is missing" in matrix.htpforge("status", "--check", code=1)
    foreseen = json.loads(matrix.htpforge("status", "--json", "build:2-X", "mark=b"))["tasks"]
    assert foreseen == {
        "make:2": {"action": "run", "reason": "command changed (a -> b)"},
        "build:2-X": {"action": "wait", "reason": "only if the outputs of make:2 change"},
    }
    assert matrix.artifacts().keys() == before.keys() - {"pack/all.txt"}


def test_the_graph_is_drawn_in_three_formats(repo):
    repo.pipeline("a: {run: x}\nb: {needs: a, run: x}\nc: {needs: [a, b], run: x}")
    assert repo.htpforge("graph").splitlines() == [
        "●    a  run",
        "├─●  b  run  <- a",
        "●─┘  c  run  <- a, b",
    ]
    assert '"a" -> "c";' in repo.htpforge("graph", "--format", "dot")
    assert "n1 --> n2" in repo.htpforge("graph", "--format", "mermaid", "--tasks")


def test_the_store_is_shown_verified_and_pruned(repo):
    repo.pipeline("a: {outputs: {o: o}, run: 'head -c ${vars.n} /dev/zero > ${outputs.o}'}", "vars: {n: 1}")
    records = repo / ".htpforge/records"
    for days, size in [(40, 4000), (20, 2000), (0, 1000)]:
        known = set(records.glob("*/*"))
        repo.doit(f"n={size}")
        (record,) = set(records.glob("*/*")) - known
        os.utime(record, (record.stat().st_mtime - days * 86400,) * 2)
    assert "7.0 kB in 3 results" in repo.htpforge("cache")
    assert (
        repo.htpforge("cache", "prune", "--max-size", "0", "--dry-run") == "Would remove 3 results, 7.0 kB.\n"
    )
    assert repo.htpforge("cache", "prune", "--older-than", "30d") == "Removed 1 results, 4.0 kB.\n"
    assert repo.htpforge("cache", "prune", "--max-size", "2.5kB") == "Removed 1 results, 2.0 kB.\n"
    (blob,) = (repo / ".htpforge/blobs").glob("*/*")
    blob.chmod(0o644)
    blob.write_text("bad")
    assert blob.name in repo.htpforge("cache", "verify", code=1)
    assert "0 damaged" in repo.htpforge("cache", "verify")


def test_a_terminal_gets_progress_bars(matrix):
    ours, theirs = pty.openpty()
    process = matrix.start(stdout=theirs, stderr=theirs, env={"CI": "", "TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert "━" in shown.decode()
    assert "5 ran, 1 restored in" in shown.decode()


def test_a_run_with_nothing_to_do_imports_nothing_heavy(matrix):
    matrix.doit()
    lines = matrix.doit(env={"PYTHONPROFILEIMPORTTIME": "1"}).splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "htpforge.engine.session" in imported
    assert not imported & {"yaml", "jsonschema", "numpy", "onnx", "rich"}


def test_a_faulty_pipeline_stops_doit_before_it_touches_an_artifact(matrix):
    matrix.doit()
    before = matrix.artifacts()
    matrix.replace("pipeline.yaml", "gather:", "gahter:")
    assert matrix.doit(code=3) == "pipeline.yaml:16: pack: unknown key gahter.\nDid you mean gather?\n"
    assert matrix.artifacts() == before
    assert matrix.last("status") == {}


def test_stages_see_one_locale_and_paths_in_any_script(repo):
    repo.pipeline("""
        данные:
          inputs: {text: my data/-文字 it's.txt}
          outputs: {o: sub folder/结果.txt}
          env: {LEVEL: 1.10}
          run: sort ${inputs.text} > "${outputs.o}"; echo $LC_ALL $LEVEL >> ${outputs.o}
    """)
    repo.write("my data/-文字 it's.txt", "a\nB\n")
    repo.doit(env={"LC_ALL": "C"})
    assert repo.read("artifacts/данные/sub folder/结果.txt") == "B\na\nC.UTF-8 1.10\n"


def test_a_command_may_be_longer_than_the_system_allows_an_argument(repo):
    stages = "a: {outputs: {o: o}, run: 'echo ${vars.long} | wc -c > ${outputs.o}'}"
    repo.pipeline(stages, f"vars: {{long: {'x' * 140_000}}}")
    repo.doit()
    assert int(repo.read("artifacts/a/o")) == 140_001


def test_a_build_goes_on_when_nobody_reads_its_output(matrix):
    process = matrix.start()
    process.stdout.close()
    assert process.wait() == 0
    assert matrix.last("status")["pack"] == "ran"


def test_dumpdb_says_where_to_look_instead(matrix):
    assert "htpforge status" in matrix.doit("dumpdb", fails=True)


def test_ctrl_c_before_the_build_has_begun_gives_no_traceback(matrix):
    hook = "import doit.cmd_base as b\ndef stop(*_): raise KeyboardInterrupt\nb.DoitCmdBase.execute = stop\n"
    matrix.write("hook/sitecustomize.py", hook)
    assert matrix.doit(fails=True, env={"PYTHONPATH": str(matrix / "hook")}) == ""


def test_an_input_may_list_the_outputs_of_several_stages(repo):
    makers = "".join(f"{name}: {{outputs: {{o: o}}, run: 'echo {name} > ${{outputs.o}}'}}\n" for name in "ab")
    joined = "c:\n  inputs: {i: [{stage: b}, {stage: a, output: o}]}\n  outputs: {o: o}\n"
    joined += "  run: cat ${inputs.i} > ${outputs.o}"
    repo.pipeline(makers + joined)
    repo.doit()
    assert repo.read("artifacts/c/o") == "b\na\n"
    repo.edit("{stage: b}", "b.txt")
    assert "mixes the outputs of stages with paths" in repo.doit(code=3)
    repo.edit("b.txt", "{output: o}")
    assert "stage" in repo.doit(code=3)

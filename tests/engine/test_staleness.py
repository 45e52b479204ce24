"""The ways in which build tools serve stale files, each through the real command."""

import os
import shutil

import pytest

from support.repo import HOLD, new_repo

CHAIN = f"""
first:
  inputs: {{text: in.txt}}
  outputs: {{line: first.txt}}
  run: |
    head -n 1 ${{inputs.text}} > ${{outputs.line}}
    {HOLD}
second:
  inputs: {{line: {{stage: first, output: line}}}}
  outputs: {{loud: second.txt}}
  run: tr a-z A-Z < ${{inputs.line}} > ${{outputs.loud}}
"""
SECOND = "artifacts/second/second.txt"


@pytest.fixture
def built(repo):
    repo.pipeline(CHAIN)
    repo.write("in.txt", "aaa\n")
    assert repo.build() == {"first": "ran", "second": "ran"}
    return repo


def test_a_second_run_and_a_touched_input_run_nothing(built):
    assert built.build() == {"first": "up-to-date", "second": "up-to-date"}
    os.utime(built / "in.txt")
    assert built.build() == {"first": "up-to-date", "second": "up-to-date"}


def test_an_input_edited_with_size_and_mtime_kept_is_noticed_and_going_back_restores(built):
    built.sneak("in.txt", "bbb\n")
    assert built.build() == {"first": "ran", "second": "ran"}
    assert built.read(SECOND) == "BBB\n"
    assert built.last("reason")["first"] == "in.txt changed"
    built.sneak("in.txt", "aaa\n")
    assert built.build() == {"first": "restored", "second": "restored"}
    assert built.read(SECOND) == "AAA\n"


def test_an_output_that_comes_out_the_same_stops_the_rebuild(built):
    built.write("in.txt", "aaa\nmore\n")
    assert built.build() == {"first": "ran", "second": "up-to-date"}


def test_edited_and_deleted_artifacts_are_repaired_from_an_undamaged_store(built):
    built.sneak(SECOND, "XXX\n")
    shutil.rmtree(built / "artifacts/first")
    assert built.build() == {"first": "restored", "second": "restored"}
    assert built.last("reason") == {
        "first": "artifacts/first/first.txt is missing",
        "second": f"{SECOND} was edited",
    }
    assert built.read(SECOND) == "AAA\n"


def test_a_changed_command_and_a_renamed_output_run_again(built):
    built.replace("pipeline.yaml", "a-z A-Z", "a b")
    assert built.build() == {"first": "up-to-date", "second": "ran"}
    built.replace("pipeline.yaml", "second.txt", "second.csv")
    assert built.build()["second"] == "ran"
    assert built.artifacts() == {"first/first.txt": b"aaa\n", "second/second.csv": b"bbb\n"}


@pytest.mark.parametrize("undone", [False, True])
def test_an_input_edited_during_its_stage_is_never_recorded(built, undone):
    built.write("in.txt", "bbb\n")
    process, _ = built.start_held()
    built.sneak("in.txt", "ccc\n")
    if undone:
        built.sneak("in.txt", "bbb\n")
    built.hold.unlink()
    assert "in.txt changed during the build" in built.finish(process, code=1)
    built.write("in.txt", "bbb\n")
    assert built.build() == {"first": "ran", "second": "ran"}


def test_a_record_whose_blob_is_gone_or_damaged_is_rebuilt_and_then_serves_again(built):
    gone, damaged = (built / ".htpforge/blobs").glob("*/*")
    gone.unlink()
    damaged.chmod(0o644)
    damaged.write_text("bad\n")
    built.doit("clean")
    assert built.build() == {"first": "ran", "second": "ran"}
    built.doit("clean")
    assert built.build() == {"first": "restored", "second": "restored"}
    assert built.read(SECOND) == "AAA\n"


def test_a_stage_can_follow_one_whose_blobs_were_pruned(built):
    built.htpforge("cache", "prune", "--max-size", "0")
    built.replace("pipeline.yaml", "a-z A-Z", "a b")
    assert built.build() == {"first": "up-to-date", "second": "ran"}


def test_damaged_notes_of_earlier_runs_cost_no_rebuild(built):
    for name in ("state.json", "hashes.json", "plan.json"):
        built.write(f".htpforge/{name}", '{"version": 1, "ta')
    assert built.build() == {"first": "up-to-date", "second": "up-to-date"}


def test_keys_do_not_depend_on_the_folder_or_the_time(built, tmp_path):
    other = new_repo(tmp_path / "другой 目录", HTPFORGE_CACHE_DIR=str(built / ".htpforge"))
    other.pipeline(CHAIN)
    other.write("in.txt", "aaa\n")
    assert other.build() == {"first": "restored", "second": "restored"}
    assert not (other / ".htpforge").exists()


def test_a_forced_run_bypasses_the_store_and_its_failure_is_not_forgotten(repo):
    repo.pipeline(
        "count: {outputs: {n: n.txt}, run: 'test ! -e broken; echo . >> runs; cp runs ${outputs.n}'}"
    )
    repo.doit()
    assert repo.build("-a") == {"count": "ran"}
    repo.doit("forget", "count")
    assert repo.build() == {"count": "ran"}
    assert repo.read("artifacts/count/n.txt") == ".\n" * 3
    repo.write("broken", "")
    repo.doit("-a", code=1)
    assert repo.build(code=1) == {"count": "failed"}


def test_programs_scripts_tools_and_variables_are_in_the_key(repo):
    repo.env["PATH"] = f"{repo / 'bin'}{os.pathsep}{os.environ['PATH']}"
    repo.env |= {"FLAVOUR": "secret-1", "PYTHONDONTWRITEBYTECODE": ""}
    repo.pipeline("""
        piped: {outputs: {o: o}, run: 'true | X=1 env mytool > ${outputs.o}'}
        script: {outputs: {o: o}, run: 'python3 scripts/make.py > ${outputs.o}'}
        sdk: {outputs: {o: o}, tools: [sdk], run: 'cat sdk/lib.so > ${outputs.o}'}
        env: {outputs: {o: o}, env: [FLAVOUR], run: 'echo $FLAVOUR | wc -c > ${outputs.o}'}
        other: {outputs: {o: o}, run: 'echo > ${outputs.o}'}
    """)
    repo.write("bin/mytool", "#!/bin/sh\necho 1\n", executable=True)
    repo.write("scripts/make.py", "import helper\nprint(helper.VALUE)\n")
    repo.write("scripts/helper.py", "VALUE = 1\n")
    repo.write("sdk/lib.so", "1\n")
    repo.doit()
    repo.sneak("bin/mytool", "#!/bin/sh\necho 2\n")
    repo.sneak("scripts/helper.py", "VALUE = 2\n")
    repo.sneak("sdk/lib.so", "2\n")
    repo.doit(env={"FLAVOUR": "secret-2"})
    assert repo.last("reason") == {
        "piped": "tool mytool changed",
        "script": "code changed (scripts/helper.py)",
        "sdk": "tool sdk changed",
        "env": "env FLAVOUR changed",
        "other": "",
    }
    assert {repo.read(f"artifacts/{name}/o") for name in ("piped", "script", "sdk")} == {"2\n"}
    assert not any(b"secret-" in file.read_bytes() for file in repo.root.rglob("*") if file.is_file())


def test_the_same_command_on_another_model_is_other_work(repo):
    repo.pipeline(
        "copy: {inputs: {m: '${vars.model}'}, outputs: {o: o}, run: 'cat ${inputs.m}/* > ${outputs.o}'}",
        "vars: {model: a}",
    )
    repo.write("a/weights", "A")
    repo.write("b/weights", "B")
    repo.doit()
    repo.doit("model=b")
    assert repo.read("artifacts/copy/o") == "B"


def test_files_added_renamed_and_edited_in_a_folder_are_noticed_and_named(repo):
    repo.pipeline("copy: {inputs: {d: data}, outputs: {d: data}, run: 'cp -r ${inputs.d} ${outputs.d}'}")
    repo.write("data/a", "1")
    repo.write("data/deep/b", "2")
    (repo / "data/empty").mkdir()
    repo.doit()
    (repo / "data/a").rename(repo / "data/c")
    repo.sneak("data/deep/b", "3")
    repo.doit()
    assert repo.last("reason") == {"copy": "data changed (added c; removed a; edited deep/b)"}
    repo.write("artifacts/copy/data/stray", "")
    assert repo.build() == {"copy": "restored"}
    assert repo.artifacts() == {"copy/data/c": b"1", "copy/data/deep/b": b"3"}
    assert (repo / "artifacts/copy/data/empty").is_dir()


def test_outputs_that_are_links_become_copies_and_stages_cannot_damage_their_inputs(repo):
    repo.pipeline("""
        link:
          inputs: {text: in.txt}
          outputs: {hard: hard, soft: soft}
          run: ln ${inputs.text} ${outputs.hard}; ln -s "$PWD"/${inputs.text} ${outputs.soft}
        vandal:
          inputs: {hard: {stage: link, output: hard}}
          run: echo more >> ${inputs.hard}
    """)
    repo.write("in.txt", "old")
    repo.doit()
    repo.write("in.txt", "new")
    assert repo.artifacts() == {"link/hard": b"old", "link/soft": b"old"}
    repo.htpforge("cache", "verify")


def test_a_command_runs_again_when_a_stage_that_it_only_needs_gives_other_outputs(repo):
    repo.pipeline(
        """
        make: {outputs: {o: o}, run: 'echo ${vars.n} > ${outputs.o}'}
        peek: {needs: [make], outputs: {o: o}, run: 'cp artifacts/make/o ${outputs.o}'}
        """,
        "vars: {n: 1}",
    )
    repo.doit()
    repo.doit("n=2")
    assert repo.read("artifacts/peek/o") == "2\n"


def test_artifacts_of_variants_and_stages_that_are_gone_are_removed(repo):
    stages = "a: {outputs: {o: o}, run: 'echo ${matrix.n} > ${outputs.o}'}\n"
    repo.pipeline(stages + "b: {outputs: {o: o}, run: 'echo > ${outputs.o}'}", "matrix: {n: [1, 2]}")
    repo.doit()
    repo.pipeline(stages, "matrix: {n: [2]}")
    repo.doit()
    assert list(repo.artifacts()) == ["a/2/o"]


def test_a_removed_stage_loses_its_folder_also_when_the_store_has_gone(repo):
    repo.pipeline("a: {run: 'true'}\nb: {outputs: {o: o}, run: 'echo > ${outputs.o}'}")
    repo.doit()
    repo.doit("a")
    repo.write("artifacts/mine/notes", "")
    shutil.rmtree(repo / ".htpforge")
    repo.pipeline("a: {run: 'true'}")
    repo.doit()
    assert list(repo.artifacts()) == ["mine/notes"]

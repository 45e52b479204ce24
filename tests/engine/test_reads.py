"""A result is reused only while all that its task was seen to read is as it was."""

import importlib.util
import shutil

import pytest

from support import require
from support.repo import new_repo, pipeline_text, wait_for

WORDS, PRINT = 'WORD = "old"\n', "import words\nprint(words.WORD)\n"
# The command; then its files, of which the first holds the word that it prints.
CASES = {
    "options": ("bash -euo pipefail a/gen.sh", {"a/gen.sh": "echo old"}),
    "cd": ("cd b && timeout -s KILL 60 python -W ignore gen.py", {"b/words.py": WORDS, "b/gen.py": PRINT}),
    "module": ("python -m pkg.mod", {"pkg/__init__.py": 'print("old")', "pkg/mod.py": ""}),
    "linked": ("python linked.py", {"d/words.py": WORDS, "d/gen.py": PRINT}),
    "isolated": ("python -E e/gen.py", {"e/words.py": WORDS, "e/gen.py": PRINT}),
    "path": ("PYTHONPATH=f:$PYTHONPATH python -P d/gen.py", {"f/words.py": WORDS}),
    "prefix": ("python -X pycache_prefix=$PWD/../pyc g/gen.py", {"g/words.py": WORDS, "g/gen.py": PRINT}),
    "sourced": ('. ./h.env; echo "$WORD"', {"h.env": "WORD=old"}),
    "outside": ("cd far && cat word", {"../far/word": "old\n"}),
    "beside": ("python ../tools/gen.py", {"../tools/words.py": WORDS, "../tools/gen.py": PRINT}),
    "background": ("(sleep 0.05; cat < i.txt) & wait", {"i.txt": "old\n"}),
    "hard": ("ln j.txt ../j; cat ../j; rm ../j", {"j.txt": "old\n"}),
}


def commands(repo, **runs):
    stages = (
        f"{name}:\n  outputs: {{o: o}}\n  run: |\n    ({run}) > ${{outputs.o}}" for name, run in runs.items()
    )
    repo.pipeline("\n".join(stages))


def ran(repo, *words, **options):
    return {name for name, status in repo.build(*words, **options).items() if status == "ran"}


def test_an_edit_reruns_just_the_tasks_that_read_the_file_however_they_came_to(repo):
    repo.env["PYTHONDONTWRITEBYTECODE"] = ""
    commands(repo, **{name: run for name, (run, _) in CASES.items()})
    for _, files in CASES.values():
        for name, text in files.items():
            repo.write(name, text)
    (repo / "linked.py").symlink_to("d/gen.py")
    (repo / "far").symlink_to("../far")
    assert "warning" not in repo.doit("-n", "4")
    assert ran(repo, "-a") == CASES.keys()  # Now from bytecode.
    for name in ("notes.txt", "other.py", "b/other.py", "d/notes.txt", "pkg/other.py"):
        repo.write(name, "unrelated")
    assert not ran(repo)
    edited = {name: next(iter(files)) for name, (_, files) in CASES.items()}
    for file in edited.values():
        repo.sneak(file, repo.read(file).replace("old", "new"))
    status = repo.htpforge("status")
    assert "options: a/gen.sh changed" in status and "cd: code changed (b/words.py)" in status
    assert ran(repo, "-n", "4") == CASES.keys()
    assert set(repo.artifacts().values()) == {b"new\n"}
    repo.sneak("a/gen.sh", "echo old")
    assert not ran(repo) and repo.tasks("restored") == {"options"}


def test_folders_links_and_absent_paths_count(repo):
    commands(
        repo,
        listed="echo data/*",
        absent="cat local.cfg || true",
        size="stat -c %s data/a",
        link="cd current && cat a",
        shadowed="python gen.py",
        globbed="python glob_here.py",
    )
    repo.write("data/a", "1")
    repo.write("more/a", "2")
    repo.write(
        "gen.py", "import colorsys, importlib.metadata as m\nprint(colorsys.__file__, m.version('doit'))"
    )
    repo.write("glob_here.py", "import glob, os\nprint(glob.glob(os.path.abspath('*.csv')))")
    (repo / "current").symlink_to("data")
    repo.doit()

    def after(name, text):
        repo.write(name, text)
        ran(repo)
        return {task: reason for task, reason in repo.last("reason").items() if reason}

    assert after("data/b", "") == {"listed": "added data/b"}
    assert after("data/b", "more") == {}
    assert after("x.csv", "") == {"globbed": "added x.csv"}
    assert after("local.cfg", "")["absent"] == "added local.cfg"
    assert after("colorsys.py", "")["shadowed"] == "added colorsys.py"
    assert after("data/a", "11") == {"size": "data/a changed", "link": "data/a changed"}
    (repo / "current").unlink()
    (repo / "current").symlink_to("more")
    assert ran(repo) == {"link"} and repo.read("artifacts/link/o") == "2"


def test_a_python_stage_and_the_programs_that_it_starts_are_observed(repo):
    stage = """
    import importlib, subprocess
    from htpforge import Output, stage

    @stage(outputs={"o": Output("o")})
    def mine(ctx):
        word = importlib.import_module("plugins." + open("which").read()).WORD
        ctx.outputs["o"].write_text(word + subprocess.check_output(["cat", "tail"], text=True))
    """
    for name, text in {"mine.py": stage, "which": "a", "plugins/a.py": WORDS, "tail": "1"}.items():
        repo.write(name, text)
    repo.pipeline("mine: {uses: ./mine.py}")
    repo.doit()
    repo.write("notes.txt", "")
    repo.write("plugins/b.py", "")
    assert not ran(repo)
    repo.sneak("plugins/a.py", WORDS.replace("old", "new"))
    assert ran(repo) and repo.read("artifacts/mine/o") == "new1"
    repo.sneak("tail", "2")
    assert ran(repo) and repo.read("artifacts/mine/o") == "new2"


def test_what_a_task_makes_for_itself_is_no_reason_to_run_again(repo):
    commands(
        repo,
        scratch="mkdir -p build; cp in build/x; cat build/x; ls build; echo . >> log",
        temporary="cp in tmp; cat tmp; rm tmp",
        cached="[ -e cache ] || cp in cache; cat cache",
        mode="cat tool.sh; chmod +x tool.sh; ./tool.sh",
    )
    repo.write("in", "1")
    repo.write("tool.sh", "#!/bin/sh\n", executable=True)
    assert "warning" not in repo.doit()
    assert not ran(repo)
    repo.write("cache", "2")
    assert ran(repo) == {"cached"}


def test_a_task_that_rewrites_what_it_read_says_so_and_runs_again(repo):
    commands(repo, count="n=$(cat n); echo $((n + 1)) > n; echo $n")
    repo.write("n", "1")
    assert "count: n changed while it ran, so it will run again." in repo.doit()
    assert ran(repo) and repo.read("artifacts/count/o") == "2\n"


@pytest.mark.parametrize("undone", [False, True])
def test_a_file_or_folder_that_changes_during_a_stage_is_never_served(repo, tmp_path, undone):
    def while_it_runs(run, change, undo):
        pause = f"touch {tmp_path}/started; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
        commands(repo, task=f"{run}; {pause}; {run}; touch {tmp_path}/done; sleep 0.3")
        for name in ("started", "go", "done"):
            (tmp_path / name).unlink(missing_ok=True)
        process = repo.start()
        wait_for((tmp_path / "started").exists)
        change()
        (tmp_path / "go").touch()
        wait_for((tmp_path / "done").exists)
        if undone:
            undo()
        return process

    repo.write("data/a", "1")
    process = while_it_runs(
        "cat data/a", lambda: repo.sneak("data/a", "2"), lambda: repo.sneak("data/a", "1")
    )
    assert "data/a changed during the build" in repo.finish(process, code=1)
    process = while_it_runs("ls data", (repo / "data/b").touch, (repo / "data/b").unlink)
    assert "data changed while it ran" in repo.finish(process)
    assert ran(repo) and repo.read("artifacts/task/o") == ("a\n" if undone else "a\nb\n") * 2


def test_the_shared_cache_answers_each_checkout_by_its_own_files(tmp_path):
    require(importlib.util.find_spec("fsspec"), "install the `remote` extra")
    text = pipeline_text("gen: {outputs: {o: o}, run: 'sh gen.sh > ${outputs.o}'}")
    for number, (word, status) in enumerate(
        [("a", "ran"), ("b", "ran"), ("a", "restored"), ("b", "restored")]
    ):
        files = {"gen.sh": f"echo {word}"}
        repo = new_repo(tmp_path / str(number), text, files, HTPFORGE_REMOTE_CACHE=str(tmp_path / "cache"))
        assert (repo.build(), repo.read("artifacts/gen/o")) == ({"gen": status}, f"{word}\n")


def test_where_reads_cannot_be_observed_it_says_so_once_and_the_result_stays_there(repo):
    commands(repo, a="sh gen.sh", b="cat gen.sh")
    repo.write("gen.sh", "echo old")
    off = {"HTPFORGE_OBSERVE": "off"}
    assert repo.doit(env=off).count("List those under `tools`.") == 1
    assert not ran(repo, env=off)
    assert ran(repo) == {"a", "b"}


def test_a_build_inside_a_stage_cannot_observe_and_still_works(repo):
    inner = new_repo(repo / "../inner", pipeline_text("a: {outputs: {o: o}, run: 'echo > ${outputs.o}'}"))
    commands(repo, outer="cd ../inner && doit 2>&1")
    repo.doit()
    assert "`tools`" in repo.read("artifacts/outer/o") and inner.last("status") == {"a": "ran"}


def test_a_stage_that_traces_its_own_children_is_run_unobserved(repo):
    commands(repo, debug="python -c 'import ctypes; exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0))'")
    assert "`tools`" in repo.doit()


def test_the_lock_has_what_was_read(repo):
    commands(repo, a="sh gen.sh")
    repo.write("gen.sh", "echo old")
    repo.doit()
    shutil.rmtree(repo / ".htpforge")
    repo.doit("--locked")
    repo.write("gen.sh", "echo old # The same output.")
    assert "source gen.sh: " in repo.doit("--locked", code=1)

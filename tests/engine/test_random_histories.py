"""Whatever has happened to a repo, a build gives what a clean build would."""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from support.repo import HOLD, is_alive, new_repo

STAGES = f"""
first:
  inputs: {{text: a.txt}}
  outputs: {{o: first.txt}}
  run: cut -c 1 ${{inputs.text}} > ${{outputs.o}}
tree:
  inputs: {{first: {{stage: first}}, data: data}}
  outputs: {{o: tree}}
  run: |
    cp -r ${{inputs.data}} ${{outputs.o}}
    {HOLD}
    ./tool.sh ${{matrix.n}} < ${{inputs.first}} > ${{outputs.o}}/made
last:
  gather: [n]
  inputs: {{trees: {{stage: tree}}}}
  outputs: {{o: last.txt}}
  run: for tree in ${{inputs.trees}}; do cat $tree/*; done > ${{outputs.o}}
"""
# Few values, all of one size, so that edits often go back to an earlier state.
VERSIONS = {
    "a.txt": ["a1\n", "a2\n", "b1\n"],
    "data/x": ["1", "2"],
    "tool.sh": ["#!/bin/sh\ncat; echo $1 p\n", "#!/bin/sh\ncat; echo $1 q\n"],
}
edits = st.sampled_from([(name, text) for name, texts in VERSIONS.items() for text in texts])
picks = st.integers(0, 99)


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.repo = new_repo(Path(self.folder.name, "repo"))

    def expected(self):
        """What a clean build gives, worked out without the engine."""
        first, mark = self.repo.read("a.txt")[0] + "\n", self.repo.read("tool.sh")[-2]
        data = {path.name: path.read_text() for path in (self.repo / "data").iterdir()}
        files = {"first/first.txt": first, "last/last.txt": ""}
        for n in self.values:
            for name, text in sorted((data | {"made": f"{first}{n} {mark}\n"}).items()):
                files[f"tree/{n}/tree/{name}"] = text
                files["last/last.txt"] += text
        return {name: text.encode() for name, text in files.items()}

    @initialize()
    def start(self):
        for name, texts in VERSIONS.items():
            self.repo.write(name, texts[0], executable=name == "tool.sh")
        self.change_matrix([1, 2])
        self.build(())

    @rule(edit=edits)
    def edit(self, edit):
        self.repo.sneak(*edit)

    @rule()
    def add_or_remove_a_sample(self):
        path = self.repo / "data/y"
        path.unlink() if path.exists() else path.write_text("y")

    @rule(values=st.sampled_from([[1], [1, 2], [2, 3]]))
    def change_matrix(self, values):
        self.values = values
        self.repo.pipeline(STAGES, f"matrix: {{n: {values}}}")

    @rule(
        folder=st.sampled_from(["artifacts", ".htpforge/blobs", ".htpforge"]),
        pick=picks,
        delete=st.booleans(),
    )
    def damage_a_file(self, folder, pick, delete):
        files = sorted(path for path in (self.repo / folder).rglob("*") if path.is_file())
        if files:
            path = files[pick % len(files)]
            path.chmod(0o644)
            path.unlink() if delete else path.write_bytes(b"?" * path.stat().st_size)

    @rule(folder=st.sampled_from(["artifacts", "artifacts/tree", ".htpforge/blobs", ".htpforge/records"]))
    def delete_a_folder(self, folder):
        shutil.rmtree(self.repo / folder, ignore_errors=True)

    @rule(edit=edits, kill=st.booleans())
    def disturb_a_stage(self, edit, kill):
        self.repo.doit("forget", "tree")
        process, stage = self.repo.start_held()
        self.repo.sneak(*edit)
        if kill:
            os.killpg(process.pid, signal.SIGKILL)
        self.repo.hold.unlink()
        process.communicate()
        assert not is_alive(stage)

    @rule(pick=picks, number=st.sampled_from([signal.SIGKILL, signal.SIGINT]))
    def kill_at_any_moment(self, pick, number):
        process = self.repo.start("-a", "-n", "2")
        process.stdout.readline()
        time.sleep(pick / 500)  # Any moment will do: none may matter.
        process.send_signal(number)
        process.communicate()

    @rule(words=st.sampled_from([(), ("-n", "2")]))
    def build(self, words):
        self.repo.doit(*words)
        assert self.repo.artifacts() == self.expected()

    def teardown(self):
        with self.folder:
            if (self.repo / "pipeline.yaml").exists():
                self.build(())
                clean = new_repo(Path(self.folder.name, "clean"))
                unwanted = shutil.ignore_patterns("artifacts", ".htpforge", "pipeline.lock")
                shutil.copytree(self.repo.root, clean.root, ignore=unwanted, dirs_exist_ok=True)
                clean.doit()
                assert self.repo.artifacts() == clean.artifacts()


@pytest.mark.parametrize("histories", [3, pytest.param(15, marks=pytest.mark.slow)])
def test_after_random_edits_reverts_deletions_and_kills_a_build_equals_a_clean_one(histories):
    chosen = settings(max_examples=histories, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(History, settings=chosen)

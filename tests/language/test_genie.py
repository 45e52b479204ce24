"""From a Hugging Face folder to libGenie's tokens."""

import json

import numpy as np
import pytest

from htpforge.cli.generate import lay_out
from htpforge.language.settings import Settings
from htpforge.model.io import load
from htpforge.runners.genie import generate
from htpforge.verify.perplexity import logits
from support.language import words, write_language_model
from support.release import htpforge, members_of
from support.repo import Repo

BUNDLE = "release/model.tar.gz"


def started(folder, capsys, family, *words_):
    write_language_model(folder / "model", family)
    (folder / "text.txt").write_text(words(2000))
    given = ["--samples", folder / "text.txt", "--soc", "SM8750", "--into", folder / "repo"]
    htpforge(capsys, "init", folder / "model", *given, *words_)
    return Repo(folder / "repo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama", "w8a16"), ("qwen2", "w4a16"), ("qwen3", "w4a16, block_size: 32"), ("ernie4_5", "w8a16")],
)
def test_genie_gives_the_simulations_greedy_tokens_up_to_a_full_context(family, precision, tmp_path, capsys):
    repo = started(tmp_path, capsys, family, "--parts", "2")
    repo.edit("with: {precision: w8a16}", f"with: {{precision: {precision}}}")
    repo.doit("-n", "2")
    (scratch := tmp_path / "genie").mkdir()
    config, prompt = (
        lay_out(repo.artifact(BUNDLE), scratch),
        list(range(10, 37)),
    )  # Over two calls of 12 rows.
    assert len(config["dialog"]["engine"]["model"]["binary"]["ctx-bins"]) == 2
    answer = [int(token) for token in "".join(generate(scratch, config, prompt, 99)).split()]
    tokens = [1] * (family == "llama") + prompt + answer
    assert len(tokens) >= 48
    model = load(repo.artifact("calibrate/model.onnx"))
    [scores] = logits(model, Settings.of(model.metadata_props), [np.array([tokens[:-1]], np.int32)])
    assert scores.argmax(1)[-len(answer) :].tolist() == answer and len(set(answer)) > 2


@pytest.mark.slow
def test_a_bundle_is_reproducible_answers_text_and_an_edit_compiles_one_part(tmp_path, capsys):
    repo, other = (started(tmp_path / name, capsys, "llama", "--parts", "2") for name in ("a", "other place"))
    repo.doit("-n", "2")
    other.doit()
    assert repo.artifact(BUNDLE).read_bytes() == other.artifact(BUNDLE).read_bytes()
    members = members_of(repo.artifact(BUNDLE))
    assert {
        "verify/genie_config.json",
        "verify/tokenizer.json",
        "verify/part_2/context.bin",
    } <= members.keys()
    assert json.loads(members["manifest.json"])["language_models"][0]["speed"]["tokens_per_second"] > 0
    report = repo.artifact("release/report.html").read_text()
    assert all(text in report for text in ("tokens a second", "in simulation", "On the emulator"))
    said = htpforge(capsys, "generate", repo.artifact(BUNDLE), "w5 w6", "--max-tokens", "3")
    assert "unshared twins" in said and said.splitlines()[0].count("w") == 3
    assert "takes 1 to 47" in htpforge(capsys, "generate", repo.artifact(BUNDLE), words(60), fails=True)
    moved = repo.artifact(BUNDLE).rename(tmp_path / "moved.tar.gz")
    assert "Give --artifacts" in htpforge(capsys, "generate", moved, "w5", fails=True)

    repo.edit("with: {precision: w8a16}", "with: {overrides: {layers.1.mlp.*_proj: {precision: w4a16}}}")
    repo.edit("max_drop: 0.05", "max_drop: 0")
    repo.doit("compile")
    assert [name for name in repo.tasks("ran") if "compile" in name] == ["compile:2"]
    assert "above max_drop: 0" in repo.doit(fails=True)
    assert "perplexity" in repo.artifact("verify/failed-report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("soc: SM8750", "soc: SM8450", "a language model's 16-bit norms need v73"),
        ("with: {precision: w8a16}", "with: {precision: w8a8}", "takes w8a16 or w4a16"),
        ("with: {precision: w8a16}", "with: {block_size: 32}", "block_size is for 4-bit weights"),
        ("part: [1]", "part: [1, 2]", "part must be one of 1 to 1"),
        ("task: language_model", "task: embedding", "takes task: language_model"),
    ],
)
def test_what_cannot_work_is_refused_when_the_plan_is_made(old, new, said, tmp_path, capsys):
    (repo := started(tmp_path, capsys, "llama")).edit(old, new)
    assert said in repo.doit("list", fails=True)

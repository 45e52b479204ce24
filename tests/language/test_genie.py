"""From a Hugging Face folder to libGenie's tokens."""

import json

import numpy as np
import pytest

from htpforge.cli.generate import lay_out
from htpforge.language.settings import Settings
from htpforge.model.io import load
from htpforge.runners.genie import generate
from htpforge.verify.gate import Thresholds, shortfalls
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
    repo.edit("precision: w8a16, recipe: fast", f"precision: {precision}")
    repo.doit("-n", "2")
    (scratch := tmp_path / "genie").mkdir()
    config, prompt = (
        lay_out(repo.artifact(BUNDLE), scratch),
        [int(word[1:]) for word in words(27, seed=1).split()],
    )  # Over two calls of 12 rows.
    assert len(config["dialog"]["engine"]["model"]["binary"]["ctx-bins"]) == 2
    answer = [int(token) for token in "".join(generate(scratch, config, prompt, 99)).split()]
    tokens = [1] * (family == "llama") + prompt + answer
    assert len(tokens) >= 48
    model = load(repo.artifact("calibrate/model.onnx"))
    [scores] = logits(model, Settings.of(model.metadata_props), [np.array([tokens[:-1]], np.int32)])
    scores = scores[-len(answer) :]
    behind = scores.max(1) - scores[range(len(answer)), answer]
    # One rounding of the cache the other way moves a logit by about 0.01, which can decide a near tie.
    assert np.count_nonzero(behind) <= 1 and behind.max() < 0.03
    assert len(set(answer)) > 2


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

    repo.edit("recipe: fast", "recipe: fast, overrides: {layers.1.mlp.*_proj: {precision: w4a16}}")
    repo.edit("max_drop: 0.05", "min_top1_agreement: 1, min_sqnr_db: 30")
    repo.doit("compile")
    assert [name for name in repo.tasks("ran") if "compile" in name] == ["compile:2"]
    assert "below min_sqnr_db: 30" in repo.doit(fails=True)
    assert "block_size" in repo.artifact("verify/failed-report.html").read_text()


@pytest.mark.parametrize(
    ("perplexity", "divergence", "last", "said"),
    [
        (10.4, 0.02, 0.1, ""),
        (10.6, 0.02, 0.1, "above max_drop"),
        (10, 0.1, 0, "not confirm"),
        (10, 0.02, 2, "not confirm"),
    ],
)
def test_the_gate_holds_the_perplexity_and_the_binaries_to_the_simulation(perplexity, divergence, last, said):
    confirmed = {"kl_divergence": divergence, "last_kl_divergence": last, "simulated_kl_divergence": 0.02}
    language = {"simulated": {"perplexity": perplexity, "float_perplexity": 10}, "confirmed": confirmed}
    found = "".join(
        shortfalls({"language": language, "outputs": [], "metric": None}, Thresholds(max_drop=0.05))
    )
    assert said in found and bool(found) == bool(said)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("soc: SM8750", "soc: SM8450", "share_weights"),
        ("precision: w8a16", "precision: w8a8", "takes w8a16 or w4a16"),
        ("recipe: fast", "block_size: 32", "block_size is for 4-bit weights"),
        ("part: [1]", "part: [1, 2]", "part must be one of 1 to 1"),
        ("task: language_model", "task: embedding", "takes task: language_model"),
    ],
)
def test_what_cannot_work_is_refused_when_the_plan_is_made(old, new, said, tmp_path, capsys):
    (repo := started(tmp_path, capsys, "llama")).edit(old, new)
    assert said in repo.doit("list", fails=True)

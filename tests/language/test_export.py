import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from htpforge import UserError
from htpforge.language import forms
from htpforge.language.export import export, rotated
from htpforge.language.settings import read_settings
from htpforge.language.text import Text
from htpforge.runtime import cpu_session
from htpforge.samples.text import read_windows
from htpforge.verify.perplexity import logits
from support.language import FAMILIES, words, write_language_model

RECORDED = np.load(Path(__file__).with_name("transformers_logits.npz"))


def settings_of(folder):
    return replace(read_settings(folder), context_length=48, prompt_rows=8)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_graphs_with_their_cache_and_a_whole_window_give_transformers_logits(family, tmp_path):
    settings = settings_of(folder := write_language_model(tmp_path / "model", family))
    model, tokens, found, held = export(folder, settings), RECORDED["tokens"], [], {}
    for start, rows in [(0, 8), (8, 8), *((at, 1) for at in range(16, 20))]:
        graph = forms.with_rows(model, settings, rows)
        feed = {
            x.name: np.zeros([d.dim_value for d in x.type.tensor_type.shape.dim], "f")
            for x in graph.graph.input
        }
        for name, values in held.items():
            feed[name][tuple(map(slice, values.shape))] = values
        feed |= forms.positions(settings, start, rows, 48 - rows) | {
            "input_ids": tokens[:, start : start + rows]
        }
        *caches, last = cpu_session(graph).run(None, feed)
        for name, new in zip((name for name in feed if "past" in name), caches, strict=True):
            held[name] = np.concatenate([held[name], new], 3 if "key" in name else 2) if start else new
        found.append(last[0])
    np.testing.assert_allclose(np.concatenate(found), RECORDED[family][:20], atol=1e-4)
    np.testing.assert_allclose(*logits(model, settings, [tokens]), RECORDED[family], atol=1e-4)


@given(st.integers(1, 700))
def test_the_rotation_is_orthogonal_and_spreads_every_channel(width):
    matrix = rotated(np.eye(width, dtype=np.float32))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    assert np.abs(matrix).max() <= 1.415 / np.sqrt(width)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "qwen3_moe"}, "model_type 'qwen3_moe'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no causal language model"),
        ({"hidden_act": "gelu"}, 'hidden_act: "gelu"'),
        ({"rope_scaling": {"type": "yarn"}}, 'rope_type: "yarn"'),
        ({"rope_scaling": None, "rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"num_key_value_heads": 3}, "do not fit 3 KV heads"),
        ({"intermediate_size": 64}, r"gate_proj.weight is \[128, 96\]"),
        ({"num_hidden_layers": 1}, "the weights hold model.layers.1"),
        ({"num_hidden_layers": 3}, "the weights lack model.layers.2"),
        ({"vocab_size": 10**9}, "The limit is 16 GB"),
    ],
)
def test_any_other_architecture_or_setting_is_refused_by_name(change, said, tmp_path):
    config = write_language_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=said):
        export(config.parent, settings_of(config.parent))


def test_shards_give_the_same_model_and_a_cut_one_is_named(tmp_path):
    folder = write_language_model(tmp_path / "model")
    whole, weights = export(folder, settings_of(folder)), load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: x for name, x in weights.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert export(folder, settings_of(folder)) == whole
    (folder / "1.safetensors").write_bytes((folder / "1.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"1\.safetensors is truncated"):
        export(folder, settings_of(folder))


@pytest.fixture
def text(tmp_path):
    return Text.of_model(folder := write_language_model(tmp_path / "model"), settings_of(folder))


def test_chats_go_through_the_template_however_the_file_was_saved(text, tmp_path):
    chats = [[{"role": "user", "content": words(45, seed=seed)}] for seed in range(2)]
    lines = [json.dumps({"messages": chats[0]}), "", json.dumps(chats[1])]
    (tmp_path / "a.JSONL").write_text("\r\n".join(lines), "utf-8-sig")
    expected = [[1, 2, *(int(word[1:]) for word in chat[0]["content"].split()), 3] for chat in chats]
    assert [tokens for _, tokens in read_windows(text, tmp_path / "a.JSONL")] == expected


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", b'{"text": "w5"}\n{', r"a\.jsonl:2 is not JSON"),
        ("a.jsonl", b'{"prompt": "w5"}', r"a\.jsonl:1 has no `messages`"),
        ("a.txt", "w5".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"w5 w6", "has 2 tokens, and 47 are the least"),
        ("a.pdf", b"", "no text file"),
    ],
)
def test_text_that_will_not_do_is_named(text, tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=said):
        read_windows(text, tmp_path / name)


def test_without_tokenizers_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UserError, match=r"htpforge\[language\]"):
        Text.of_model(folder := write_language_model(tmp_path / "model"), settings_of(folder))


def test_a_chat_template_cannot_reach_python(text):
    with pytest.raises(UserError, match="chat template fails"):
        replace(text, template="{{ messages.__class__.__mro__ }}").chat([])

"""Tiny seeded language models, as Hugging Face folders."""

import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TINY = {
    "vocab_size": 96,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 48,
    "rms_norm_eps": 1e-5,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    "qwen2": {"rope_theta": 1e4, "tie_word_embeddings": True},
    "qwen3": {"rope_theta": 1e3, "head_dim": 32},
    "ernie4_5": {"rope_theta": 2e3, "head_dim": 16, "tie_word_embeddings": False},
}
TEMPLATE = "{{ bos_token }}{% for each in messages %} w2 {{ each.content }} w3{% endfor %}"


def shapes_of(config):
    family, width, inner = (config[key] for key in ("model_type", "hidden_size", "intermediate_size"))
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = (head * config[key] for key in ("num_attention_heads", "num_key_value_heads"))
    sizes = {"q": queries, "k": keys, "v": keys}
    layer = {f"self_attn.{x}_proj.weight": (size, width) for x, size in sizes.items()}
    layer |= {f"self_attn.{x}_proj.bias": (size,) for x, size in sizes.items() if family == "qwen2"}
    layer |= {f"self_attn.{x}_norm.weight": (head,) for x in "qk" if family == "qwen3"}
    layer |= {"self_attn.o_proj.weight": (width, queries), "mlp.down_proj.weight": (width, inner)}
    layer |= {f"mlp.{x}_proj.weight": (inner, width) for x in ("gate", "up")}
    layer |= {f"{x}_layernorm.weight": (width,) for x in ("input", "post_attention")}
    found = {
        f"model.layers.{n}.{x}": shape
        for n in range(config["num_hidden_layers"])
        for x, shape in layer.items()
    }
    found |= {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    return found | (
        {} if config.get("tie_word_embeddings") else {"lm_head.weight": (config["vocab_size"], width)}
    )


def write_language_model(folder, family="llama", seed=0, **changes):
    """Its words are w0, w1 and so on. Llama's texts start with w1."""
    config, random = (
        {"model_type": family, **TINY, **FAMILIES[family], **changes},
        np.random.RandomState(seed),
    )
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))

    def draw(name, shape):
        values = random.standard_normal(shape).astype(np.float32) * np.float32(1 / math.sqrt(shape[-1]))
        return (1 + values if "norm" in name else values).astype(ml_dtypes.bfloat16)

    weights = {name: draw(name, shape) for name, shape in shapes_of(config).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if family == "llama":
        tokenizer.post_processor = processors.TemplateProcessing(single="w1 $A", special_tokens=[("w1", 1)])
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"bos_token": "w1", "chat_template": TEMPLATE})
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def words(count, vocabulary=TINY["vocab_size"], seed=0):
    return " ".join(f"w{n}" for n in np.random.RandomState(seed).randint(2, vocabulary, count))

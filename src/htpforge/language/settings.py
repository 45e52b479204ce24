"""What a decoder is, from its config.json. Whatever would change its arithmetic unseen is refused."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from htpforge.errors import UserError
from htpforge.model.metadata import LANGUAGE

VERSION = 1
MOST_PARTS = 9
"""Genie runs parts in the order of their names."""

# What Transformers takes where config.json is silent.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "ernie4_5": {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True},
}
_ONLY = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "use_sliding_window": False,
}
_LLAMA3 = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
_FAMILY_FIX = "Use a dense, unquantized model of the Llama, Qwen2, Qwen3 or ERNIE 4.5 family."


@dataclass(frozen=True)
class Settings:
    family: str
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    epsilon: float
    theta: float
    rope_scaling: dict[str, float] | None  # Llama 3's
    tied: bool
    most_positions: int
    ends: list[int]  # the tokens that end an answer
    context_length: int = 0
    prompt_rows: int = 0

    @classmethod
    def of(cls, metadata: Iterable[Any]) -> "Settings | None":
        """From a model's `metadata_props`. None for any other kind of model."""
        text = next((entry.value for entry in metadata if entry.key == LANGUAGE), None)
        return cls.parse(json.loads(text)) if text else None

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "Settings":
        return cls(**{key: value for key, value in record.items() if key != "version"})

    def record(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @property
    def weights(self) -> int:
        """As the binaries hold them: the embedding and the head each have their own."""
        layer = 2 * (self.heads + self.kv_heads) * self.head + 3 * self.hidden
        return self.width * (self.layers * layer + 2 * self.vocabulary)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    fix = "Give a model's whole folder: config.json, its .safetensors files and tokenizer.json."
    if not path.is_file():
        if optional:
            return {}
        raise UserError(f"{path} does not exist.", fix)
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}.", "Download it again.") from None
    if not isinstance(found, dict):
        raise UserError(f"{path} holds no JSON object.", fix)
    return found


def read_settings(folder: Path) -> Settings:
    given = read_json(path := folder / "config.json")
    family, classes = given.get("model_type"), given.get("architectures") or ["ForCausalLM"]
    if not isinstance(family, str) or family not in FAMILIES:
        raise UserError(f"{path}: model_type {family!r} is not supported.", _FAMILY_FIX)
    if "ForCausalLM" not in str(classes):
        raise UserError(f"{path}: architectures {classes} is no causal language model.", _FAMILY_FIX)
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"{path}: rope_scaling is {rope!r}, and no object.", "Download it again.")
    usual = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, **FAMILIES[family]}
    config = usual | {key: value for key, value in (given | rope).items() if value is not None}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    odd = {key: config[key] for key, only in _ONLY.items() if config.get(key, only) != only}
    odd |= {"rope_type": kind} if kind not in ("default", "llama3") else {}
    odd |= {"layer_types": "sliding_attention"} if "sliding" in str(config.get("layer_types")) else {}
    if odd:
        listed = ", ".join(f"{key}: {json.dumps(value)[:60]}" for key, value in odd.items())
        raise UserError(f"{path}: {listed} is not supported.", _FAMILY_FIX)

    def number(key: str, default: int | None = None, kinds: tuple[type, ...] = (int,)) -> Any:
        value: Any = config.get(key, default)
        if type(value) not in kinds or not value > 0:
            raise UserError(
                f"{path}: {key} is {value!r}, and must be a positive number.", "Download it again."
            )
        return value

    width, heads, real = number("hidden_size"), number("num_attention_heads"), (int, float)
    ends = read_json(folder / "generation_config.json", optional=True).get(
        "eos_token_id", config.get("eos_token_id")
    )
    settings = Settings(
        family,
        number("vocab_size"),
        width,
        number("intermediate_size"),
        number("num_hidden_layers"),
        heads,
        number("num_key_value_heads", heads),
        number("head_dim", width // heads),
        float(number("rms_norm_eps", kinds=real)),
        float(number("rope_theta", kinds=real)),
        {key: number(key, kinds=real) for key in _LLAMA3} if kind == "llama3" else None,
        bool(config.get("tie_word_embeddings")),
        number("max_position_embeddings", 2048),
        [end for end in (ends if isinstance(ends, list) else [ends]) if type(end) is int],
    )
    if heads % settings.kv_heads or settings.head % 2:
        raise UserError(
            f"{path}: {heads} heads of size {settings.head} do not fit {settings.kv_heads} KV heads.",
            "head_dim must be even, and num_key_value_heads must divide num_attention_heads.",
        )
    return settings

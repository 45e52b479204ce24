"""What Genie loads beside a language model's binaries: the tokenizer, and its two files of settings."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

CONFIG, HTP_CONFIG = "genie_config.json", "htp_backend_ext_config.json"
Entry = Mapping[str, Any]


def describe(parts: Sequence[tuple[Path, Entry]]) -> tuple[list[Entry], dict[str, Path | bytes]]:
    """The manifest's `language_models`, and their files.

    Each binary's entry comes with its tokenizer's folder.
    """
    models: list[Entry] = []
    members: dict[str, Path | bytes] = {}
    for (tokenizer, folder), own in groupby(
        parts, lambda part: (part[0], PurePosixPath(part[1]["path"]).parents[1])
    ):
        binaries = [entry for _, entry in own]
        record = json.loads((tokenizer / "language.json").read_bytes())
        paths = [str(PurePosixPath(entry["path"]).relative_to(folder)) for entry in binaries]
        written = {
            CONFIG: _config(record["settings"], record["start"], paths),
            HTP_CONFIG: _for_htp(binaries),
        }
        members |= {f"{folder}/{file.name}": file for file in sorted(tokenizer.iterdir())}
        members |= {
            f"{folder}/{name}": (json.dumps(x, indent=2) + "\n").encode() for name, x in written.items()
        }
        models.append(
            {
                "config": f"{folder}/{CONFIG}",
                "soc": binaries[0]["soc"],
                "binaries": [each["path"] for each in binaries],
            }
            | {key: record["settings"][key] for key in ("family", "context_length", "prompt_rows")}
            | {"speed": _speed(binaries, record["settings"]["prompt_rows"])}
        )
    return models, members


def _speed(binaries: Sequence[Entry], rows: int) -> Entry | None:
    """From the graphs' estimates alone, so without the time that Genie takes between them."""
    found = [[graph.get("profile") for graph in binary["graphs"]] for binary in binaries]
    if not all(map(all, found)):
        return None
    prompt, token = (max(sum(each["latency_ms"] for each in side), 1e-3) for side in zip(*found, strict=True))
    rates = {
        "tokens_per_second": round(1000 / token, 1),
        "prompt_tokens_per_second": round(1000 * rows / prompt, 1),
    }
    return rates | {key: found[0][0][key] for key in ("latency_kind", "estimated_on", "ratio")}


def _config(settings: Entry, start: Sequence[int], binaries: Sequence[str]) -> Entry:
    def versioned(**keys: Any) -> dict[str, Any]:
        return {"version": 1} | _dashed(keys)

    rope = _dashed({"type": "rope", "rope_dim": settings["head"] // 2, "rope_theta": settings["theta"]})
    if scaling := settings["rope_scaling"]:
        rope["rope-scaling"] = _dashed({"rope_type": "llama3", **scaling})
    htp = versioned(
        use_mmap=True,
        spill_fill_bufsize=0,
        mmap_budget=0,
        poll=True,
        cpu_mask="0xe0",
        kv_dim=settings["head"],
        allow_async_init=False,
    )
    context = versioned(
        size=settings["context_length"],
        n_vocab=settings["vocabulary"],
        bos_token=start[0] if start else -1,
        eos_token=settings["ends"] or -1,
    )
    engine = versioned(
        n_threads=3,
        backend=versioned(type="QnnHtp", QnnHtp=htp, extensions=HTP_CONFIG),
        model=versioned(type="binary", binary=versioned(ctx_bins=binaries), positional_encoding=rope),
    )
    tokenizer, sampler = versioned(path="tokenizer.json"), versioned(temp=0)
    return {
        "dialog": versioned(
            type="basic", context=context, sampler=sampler, tokenizer=tokenizer, engine=engine
        )
    }


def _dashed(keys: Entry) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in keys.items()}


def _for_htp(binaries: Sequence[Entry]) -> Entry:
    cores = [{"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}]
    return {
        "devices": [{"soc_model": binaries[0]["soc_id"], "dsp_arch": binaries[0]["arch"], "cores": cores}],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": any(binary["shared_weights"] for binary in binaries)},
    }

"""The peer of the benchmarks: what a user assembles today from public tools.

onnxslim fixes the shapes of paddle2onnx's model, ONNX Runtime quantizes it (min-max, per-channel int8
weights), and its QNN execution provider compiles it. Nothing here calls htpforge.

As a command it does one build, for timing from outside:

    python benchmarks/standard_route.py MODEL.onnx 1,3,48,320 SAMPLES w8a16 OUT [--soc 57:75 ...]

SAMPLES is a folder of `.npy` or `.npz` files, each one batched sample of the model's only input.
"""

import argparse
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

SM8650 = (57, 75)  # SoC id, HTP architecture
PROVIDER = "QNNExecutionProvider"
Feed = dict[str, np.ndarray]


def fix_shapes(model: Path, shape: Sequence[int], out: Path) -> Path:
    import onnxslim

    loaded = onnx.load(model)
    shapes = [f"{loaded.graph.input[0].name}:{','.join(map(str, shape))}"]
    onnx.save(onnxslim.slim(loaded, input_shapes=shapes), out)
    return out


def read_arrays(folder: Path) -> Iterator[np.ndarray]:
    for file in sorted(folder.glob("*.np[yz]")):
        loaded = np.load(file)
        yield loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]


def quantize(static: Path, samples: Iterable[Feed], precision: str, out: Path) -> Path:
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    logging.getLogger().setLevel(logging.ERROR)
    graph = onnx.load(static).graph
    feeds = iter(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    kinds = quantization.QuantType
    unsigned = {  # HTP refuses a signed LayerNorm scale
        node.input[1]: [{"quant_type": kinds.QUInt8, "symmetric": False}]
        for node in graph.node
        if node.op_type == "LayerNormalization"
    }
    config = get_qnn_qdq_config(
        static,
        Reader(),
        activation_type={"w8a8": kinds.QUInt8, "w8a16": kinds.QUInt16}[precision],
        weight_type=kinds.QInt8,
        per_channel=True,
        init_overrides=unsigned,
    )
    quantization.quantize(static, out, config)
    return out


@cache
def _devices() -> list[Any]:
    import onnxruntime_qnn

    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def session(model: Path, soc: tuple[int, int], entries: dict[str, str], **provider: str) -> Any:
    import onnxruntime_qnn

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    provider |= {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "soc_model": str(soc[0]),
        "htp_arch": str(soc[1]),
    }
    options.add_provider_for_devices(_devices(), provider)
    return onnxruntime.InferenceSession(str(model), options)


def compile_model(qdq: Path, folder: Path, soc: tuple[int, int] = SM8650, *, dump: bool = False) -> Path:
    """Write a context binary and its ONNX wrapper into a new folder, and return the wrapper."""
    folder.mkdir(parents=True)
    wrapper = folder / "model_ctx.onnx"
    entries = {
        "session.disable_cpu_ep_fallback": "1",
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",
        "ep.context_file_path": str(wrapper),
    }
    dumps = {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": str(folder)} if dump else {}
    session(qdq, soc, entries, offload_graph_io_quantization="0", **dumps)
    return wrapper


def op_count(wrapper: Path) -> int:
    """The number of QNN ops of a model that was compiled with `dump`."""
    dumps = [json.loads(file.read_text()) for file in wrapper.parent.glob("*.json")]
    return sum(len(dump["graph"]["nodes"]) for dump in dumps if "graph" in dump)


def binary_size(wrapper: Path) -> int:
    return sum(file.stat().st_size for file in wrapper.parent.glob("*.bin"))


def emulate(wrapper: Path, feeds: Iterable[Feed], soc: tuple[int, int] = SM8650) -> Iterator[Feed]:
    """The outputs of a compiled model, from the HTP emulator."""
    loaded = session(wrapper, soc, {})
    names = [output.name for output in loaded.get_outputs()]
    for feed in feeds:
        yield dict(zip(names, loaded.run(None, feed), strict=True))


def build(
    model: Path,
    shape: Sequence[int],
    samples: Path,
    precision: str,
    out: Path,
    socs: Sequence[tuple[int, int]] = (SM8650,),
    *,
    dump: bool = False,
) -> list[Path]:
    """The whole route, into a new folder. Returns a wrapper for each SoC."""
    out.mkdir(parents=True)
    static = fix_shapes(model, shape, out / "static.onnx")
    name = onnx.load(static).graph.input[0].name
    qdq = quantize(static, ({name: array} for array in read_arrays(samples)), precision, out / "qdq.onnx")
    return [compile_model(qdq, out / f"soc{soc[0]}", soc, dump=dump) for soc in socs]


def main() -> None:
    parser = argparse.ArgumentParser(description="Build a model by the standard route.")
    parser.add_argument("model", type=Path)
    parser.add_argument("shape", type=lambda text: [int(size) for size in text.split(",")])
    parser.add_argument("samples", type=Path)
    parser.add_argument("precision", choices=["w8a8", "w8a16"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--soc", action="append", type=lambda text: tuple(map(int, text.split(":"))))
    given = parser.parse_args()
    build(given.model, given.shape, given.samples, given.precision, given.out, given.soc or [SM8650])


if __name__ == "__main__":
    main()

"""Encodings files in AIMET's formats. We write 1.0.0, which Qualcomm's converters take as overrides."""

import json
import statistics
from typing import Any

import onnx
import orjson

from htpforge.model.encoding import Encoding
from htpforge.model.ops import QDQ
from htpforge.model.regions import pieces
from htpforge.model.static import StaticModel
from htpforge.quant.core.read import read_model
from htpforge.quant.formats.equalized import read_factors
from htpforge.quant.formats.qdq import read_grids


def encodings_json(model: onnx.ModelProto, *, random_samples: bool = False) -> str:
    """The encodings of a QDQ model, one tensor a line."""
    activations, constants = dict[str, Encoding](), dict[str, Encoding]()
    floats, float_constants = list[str](), list[str]()
    for net in map(read_model, pieces(model)):
        for known, found in zip((activations, constants), read_grids(net), strict=True):
            known |= found
        floats += [name for name in net.activations if name not in activations and _stays_float(net, name)]
        float_constants += [
            name
            for name in net.constants
            if net.is_float_constant(name)
            and name not in net.copies
            and any(node.op not in QDQ and node.outputs[0] in floats for node in net.readers[name])
        ]
    sections = {
        "activation_encodings": [*(_entry(*item) for item in activations.items()), *map(_fp16, floats)],
        "param_encodings": [*(_entry(*item) for item in constants.items()), *map(_fp16, float_constants)],
    }
    producer = {
        "package": "htpforge",
        "random_samples": random_samples,
        "rescaled_tensors": sorted(read_factors(model)),
    }
    parts = ['"version": "1.0.0"', f'"producer": {json.dumps(producer)}', '"excluded_layers": []']
    parts.append(f'"quantizer_args": {json.dumps(_quantizer_args(activations, constants))}')
    for title, entries in sections.items():
        lines = (orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY).decode() for entry in entries)
        parts.append(f'"{title}": [' + ",".join(f"\n  {line}" for line in lines) + "\n ]")
    return "{\n " + ",\n ".join(parts) + "\n}\n"


def _quantizer_args(activations: dict[str, Encoding], constants: dict[str, Encoding]) -> dict[str, Any]:
    """What most tensors have. Each entry still says its own."""
    narrow = [grid for grid in constants.values() if grid.bits < 32]
    weights = [grid for grid in narrow if grid.signed] or narrow
    return {
        "activation_bitwidth": statistics.mode([grid.bits for grid in activations.values()] or [16]),
        "dtype": "int" if activations or weights else "float",
        "is_symmetric": any(grid.signed for grid in weights),
        "param_bitwidth": statistics.mode([grid.bits for grid in weights] or [8 if activations else 16]),
        "per_channel_quantization": any(grid.axis is not None for grid in weights),
        "quant_scheme": "min_max",
    }


def _stays_float(net: StaticModel, name: str) -> bool:
    is_dequantized = name in net.producer and net.producer[name].op in QDQ
    return not is_dequantized and not any(node.op in QDQ for node in net.readers[name])


def _entry(name: str, grid: Encoding) -> dict[str, Any]:
    if grid.is_lpbq:
        steps = grid.block_steps.round().astype(int).ravel().tolist()
        blocks = {
            "enc_type": "LPBQ",
            "compressed_bw": 4,
            "block_size": grid.block_size,
            "per_block_int_scale": steps,
        }
        return _entry(name, grid.in_bytes) | blocks
    lowest = grid.limits[0]  # offsets are on the unsigned grid
    return {
        "name": name,
        "dtype": "INT",
        "bw": grid.bits,
        "enc_type": "PER_TENSOR" if grid.axis is None else "PER_CHANNEL",
        "is_sym": lowest < 0 and not grid.zero_point.any(),
        "scale": grid.scale.ravel(),
        "offset": (lowest - grid.zero_point).ravel().tolist(),
    } | ({"enc_type": "PER_BLOCK", "block_size": grid.block_size} if grid.block_size else {})


def _fp16(name: str) -> dict[str, Any]:
    return {"name": name, "dtype": "FLOAT", "bw": 16, "enc_type": "PER_TENSOR"}

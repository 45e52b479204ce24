"""Encodings files in AIMET's formats. We write 1.0.0, which Qualcomm's converters take as overrides."""

import json
from typing import Any

import numpy as np
import onnx

from htpforge.quant.core.grid import Grid
from htpforge.quant.core.net import Net
from htpforge.quant.formats.equalized import read_factors
from htpforge.quant.formats.qdq import QDQ, read_grids


def encodings_json(model: onnx.ModelProto, *, random_samples: bool = False) -> str:
    """The encodings of a QDQ model, one tensor a line."""
    net = Net.of(model)
    activations, constants = read_grids(net)
    floats = [name for name in net.activations if name not in activations and _stays_float(net, name)]
    float_constants = [
        name
        for name in net.constants
        if net.is_float_constant(name)
        and name not in net.copies
        and any(node.op_type not in QDQ and node.output[0] in floats for node in net.readers[name])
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
    for title, entries in sections.items():
        parts.append(f'"{title}": [' + ",".join(f"\n  {json.dumps(entry)}" for entry in entries) + "\n ]")
    return "{\n " + ",\n ".join(parts) + "\n}\n"


def _stays_float(net: Net, name: str) -> bool:
    is_dequantized = name in net.writer and net.writer[name].op_type in QDQ
    return not is_dequantized and not any(node.op_type in QDQ for node in net.readers[name])


def _entry(name: str, grid: Grid) -> dict[str, Any]:
    lowest = np.iinfo(grid.dtype).min  # offsets are on the unsigned grid
    return {
        "name": name,
        "dtype": "INT",
        "bw": grid.bits,
        "enc_type": "PER_TENSOR" if grid.axis is None else "PER_CHANNEL",
        "is_sym": lowest < 0 and not any(grid.zero_points),
        "scale": [float(f"{scale:.9g}") for scale in grid.scales],
        "offset": [lowest - zero for zero in grid.zero_points],
    }


def _fp16(name: str) -> dict[str, Any]:
    return {"name": name, "dtype": "FLOAT", "bw": 16, "enc_type": "PER_TENSOR"}

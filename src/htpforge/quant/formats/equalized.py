"""The record, in a QDQ model's metadata, of the activations whose channels were rescaled."""

import json
from collections.abc import Mapping

import numpy as np
import onnx

KEY = "htpforge.rescaled"
FORMAT_VERSION = 1
Factors = Mapping[str, np.ndarray]
"""By tensor: the float model's values times these, broadcast, are the quantized model's."""


def write_factors(model: onnx.ModelProto, factors: Factors) -> None:
    if factors:
        tensors = {
            name: {"shape": values.shape, "factors": [float(f"{value:.9g}") for value in values.ravel()]}
            for name, values in factors.items()
        }
        text = json.dumps({"version": FORMAT_VERSION, "tensors": tensors}, separators=(",", ":"))
        model.metadata_props.add(key=KEY, value=text)


def read_factors(model: onnx.ModelProto) -> Factors:
    return {
        name: np.array(entry["factors"], np.float32).reshape(entry["shape"])
        for record in model.metadata_props
        if record.key == KEY
        for name, entry in json.loads(record.value)["tensors"].items()
    }

"""A model repo that takes a small ONNX model as far as verify."""

import json

import numpy as np
import onnx

from support.models import noise
from support.repo import new_repo


def chain(folder, source, calibrate, draw=lambda seed: {"x": noise(1, 8, 64, seed=seed)}, count=12, **more):
    stages = {
        "simplify": {"uses": "simplify", "inputs": {"model": "model.onnx"}},
        "samples": {"uses": "samples", "needs": ["simplify"], "inputs": {"data": "data"}},
        "calibrate": {"uses": "calibrate", "needs": ["samples"], "with": {"recipe": "fast", **calibrate}},
        "codegen": {"uses": "qnn_codegen", "needs": ["calibrate"]},
        "compile": {"uses": "htp_compile", "needs": ["codegen"], "with": {"soc": "SM8650"}},
        "verify": {"uses": "verify", "needs": ["compile"]},
    }
    for name, changes in more.items():
        stages[name] = stages.get(name, {}) | changes
    repo = new_repo(folder, json.dumps({"version": 1, "name": "n", "stages": stages}))
    onnx.save(source, repo / "model.onnx")
    (repo / "data").mkdir()
    for seed in range(count):
        np.savez(repo / f"data/{seed:02}.npz", **draw(seed))
    return repo

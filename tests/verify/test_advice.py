"""The causes that a failed gate names."""

import numpy as np
import onnx
import pytest

from htpforge.api import no_progress
from htpforge.qnn.socs import find_soc
from htpforge.verify.accuracy import Reference
from htpforge.verify.advice import advise
from support.chain import chain
from support.models import noise, onnx_model

LAYER = onnx_model("(float[1,16] x) => (float[1,6] y) {y = MatMul(x, w)}", w=np.float32(noise(16, 6)))


@pytest.mark.parametrize(("held_out_gain", "cause"), [(0.5, "computes something else"), (50, "lack variety")])
def test_the_held_out_samples_are_simulated_to_find_the_cause(tmp_path, held_out_gain, cause):
    def draw(seed):
        return {"x": noise(1, 16, seed=seed) * np.float32(held_out_gain if seed % 4 == 3 else 1)}

    repo = chain(tmp_path, LAYER, {"precision": "w8a16"}, draw)
    repo.doit("calibrate")
    files = "simplify/model.onnx", "samples/samples", "calibrate/model.onnx"
    [node] = onnx.load(repo.artifact(files[0])).graph.node
    layer = {
        "node": node.name,
        "op_type": node.op_type,
        "tensor": "y",
        "weights_db": 45,
        "activations_db": 80,
    }
    graph = {"layers": [layer | {"cumulative_db": 45}], "outputs": [{"sqnr_db": 3}]}
    lines = list(advise(graph, Reference(*map(repo.artifact, files)), {}, find_soc("SM8650"), no_progress))
    assert [words for words in ("computes something else", "lack variety") if words in " ".join(lines)] == [
        cause
    ]


def test_a_mask_that_was_left_huge_is_named(tmp_path):
    source = onnx_model(
        "(float[1,16] x, float[1,16] m) => (float[1,16] y) {s = Add(x, m) r = Add(s, low) y = Max(r, one)}",
        low=np.float32([0] * 15 + [-1e37]),
        one=np.float32([-1] * 16),
    )
    repo = chain(
        tmp_path, source, {"recipe": "accurate"}, lambda n: dict.fromkeys("xm", noise(1, 16, seed=n))
    )
    assert "The range of r leaves no step" in repo.doit(code=1)

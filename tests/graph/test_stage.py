import numpy as np
import onnx

from support.graph import model, run
from support.repo import new_repo

PIPELINE = """\
version: 1
name: scaled
stages:
  simplify:
    uses: simplify
    inputs: {model: net.onnx}
    with:
      shapes: {x: [1, 2]}
"""


def test_the_stage_follows_a_models_external_data_and_keeps_its_output_on_an_error(tmp_path):
    repo = new_repo(tmp_path, PIPELINE)
    source = model("float[N,2] x", "y = Mul(x, w)", w=[2.0, 3.0])
    onnx.save(source, tmp_path / "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)

    def built():
        result = onnx.load(repo.artifact("simplify/model.onnx"))
        return run(result, {"x": np.ones((1, 2), np.float32)})[0].tolist()

    repo.doit()
    assert built() == [[2, 3]]
    (tmp_path / "w.bin").write_bytes(np.float32([4, 5]).tobytes())
    repo.doit()
    assert built() == [[4, 5]]
    repo.edit("{x: [1, 2]}", "{x: [1, 3]}")
    assert "pipeline.yaml:8: simplify: [1, 3] does not fit input x" in repo.doit(fails=True)
    assert built() == [[4, 5]]

import numpy as np
import onnx

from support.paddle import weights_file
from support.paddle_models import legacy_classifier
from support.repo import new_repo


def test_the_stage_follows_the_weights_beside_its_file_and_keeps_its_output_when_they_break(tmp_path):
    weights = legacy_classifier(tmp_path / "model").with_suffix(".pdiparams")
    repo = new_repo(tmp_path)
    repo.pipeline("""
        convert:
          uses: paddle_to_onnx
          inputs: {model: model/inference.pdmodel}
          with: {outputs: [logits], opset: 17, shapes: {x: [1, 3, 8, 8]}}
    """)
    artifact = repo / "artifacts/convert/model.onnx"
    repo.doit()
    first = onnx.load(artifact)
    assert first.opset_import[0].version == 17
    assert [output.name for output in first.graph.output] == ["logits"]

    shapes = {"conv2d_2.w_0": (2, 3, 3, 3), "conv2d_10.w_0": (2, 4)}
    weights.write_bytes(weights_file({name: np.ones(shape, np.float32) for name, shape in shapes.items()}))
    repo.doit()
    second = onnx.load(artifact)
    assert second != first

    weights.write_bytes(weights.read_bytes()[:-1])
    output = " ".join(repo.doit(code=1).split())
    assert "inference.pdiparams is truncated or damaged in conv2d_2.w_0" in output
    assert "Traceback" not in output
    assert onnx.load(artifact) == second

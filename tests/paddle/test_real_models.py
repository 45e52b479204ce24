import numpy as np
import onnx
import pytest
from PIL import Image

from htpforge.paddle.convert import convert
from htpforge.runtime import cpu_session
from support.paddle import paddle_outputs, with_seeded_weights

pytestmark = pytest.mark.slow

# Two shapes each, so that a size frozen by mistake shows.
SHAPES = {
    "lcnet_textline_ori": [(1, 3, 80, 160), (2, 3, 80, 160)],
    "ppocr_v2_cls": [(1, 3, 48, 192), (2, 3, 32, 100)],
    "ppocr_v4_det": [(1, 3, 64, 256), (2, 3, 32, 192)],
    "ppocr_v4_rec": [(1, 3, 48, 160), (2, 3, 48, 72)],
    "graph_only/ppocr_v5_mobile_det": [(1, 3, 64, 96), (2, 3, 96, 32)],
    "graph_only/ppocr_v5_mobile_rec_korean": [(1, 3, 48, 96), (2, 3, 48, 40)],
    "graph_only/ppocr_v5_server_rec": [(1, 3, 48, 64), (2, 3, 48, 32)],
    "graph_only/uvdoc": [(1, 3, 40, 56)],
}


def text_images(test_data, shape):
    """Real text, since a detector answers noise with zeros."""
    count, _, height, width = shape
    lines = sorted(
        file for file in (test_data / "images/lines").rglob("*") if file.suffix in (".png", ".jpg")
    )
    images = []
    for file in lines[:count]:
        image = Image.new("RGB", (width, height), "white")
        image.paste(Image.open(file).resize((width * 3 // 4, height // 2)), (width // 8, height // 4))
        images.append(np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return np.ascontiguousarray(images)


@pytest.mark.parametrize("name", SHAPES)
def test_a_real_model_matches_paddle_and_keeps_its_dynamic_dimensions(name, test_data, tmp_path):
    folder = test_data / "models" / name
    if name.startswith("graph_only"):
        folder = with_seeded_weights(folder, tmp_path / "model")
    model = convert(folder)
    onnx.checker.check_model(model, full_check=True)
    (source,) = model.graph.input
    assert source.type.tensor_type.shape.dim[0].dim_param

    feeds = [{source.name: text_images(test_data, shape)} for shape in SHAPES[name]]
    session = cpu_session(model)
    for feed, (expected,) in zip(feeds, paddle_outputs([(folder, feed) for feed in feeds]), strict=True):
        (found,) = session.run(None, feed)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4, strict=True)
        # A softmax over thousands of classes is below 1e-4 whatever the model computes.
        assert np.abs(found - expected).max() < 1e-2 * np.ptp(expected)

import numpy as np
import pytest
from PIL import Image

from htpforge import UserError
from htpforge.model.metadata import INFERENCE_YML
from htpforge.samples.inference_yml import read_preprocess
from htpforge.samples.inputs import ModelInput
from htpforge.samples.reader import Reader

LINES = "PreProcess: {transform_ops: [{DecodeImage: {img_mode: BGR}}, {CTCLabelEncode: }, {RecResizeImg: }]}"


def steps(*operations):
    return read_preprocess(f"PreProcess: {{transform_ops: [{', '.join(operations)}]}}")


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_the_steps_come_from_the_model_or_a_file_and_are_recorded(tmp_path, encoding):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png")
    inputs = [ModelInput("x", np.dtype("float32"), (1, 3, 4, 8))]
    if encoding:
        (tmp_path / "inference.yml").write_text(LINES, encoding=encoding)
        reader = Reader(inputs, tmp_path / "inference.yml")
    else:
        reader = Reader(inputs, metadata={INFERENCE_YML: LINES})
    got = reader.read(tmp_path / "a.png", "a.png")["x"]
    assert got[0, :, 0, 0].tolist() == [-1, -1, 1]
    assert not got[..., 4:].any()
    assert (
        reader.record.items()
        >= {"from": "inference.yml", "resize": "pad", "color": "BGR", "width": 8}.items()
    )


def test_a_scale_written_as_a_quotient_is_read_but_never_evaluated():
    assert steps("{NormalizeImage: {scale: 1./255.}}")["scale"] == 1 / 255
    with pytest.raises(UserError, match="NormalizeImage cannot be read.*not a number"):
        steps("{NormalizeImage: {scale: 'abs(-1)'}}")


def test_a_short_side_resize_and_a_crop_become_one_centre_crop():
    found = steps("{ResizeImage: {resize_short: 256}}", "{CropImage: {size: 224}}")
    assert (found["resize"], found["crop_fraction"]) == ("crop", 0.875)


def test_paddle_detections_spelling_is_read():
    text = "Preprocess: [{type: Resize, keep_ratio: true}, {type: NormalizeImage, norm_type: none}]"
    assert read_preprocess(text) == {"resize": "fit", "color": "RGB", "scale": 1 / 255, "antialias": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("PreProcess: {transform_ops: [{Sharpen: }]}", "Sharpen is not supported"),
        ("Global: {}", "lists no steps"),
        ("", "lists no steps"),
        ("a: [", "not valid YAML"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(text, message):
    with pytest.raises(UserError, match=message):
        read_preprocess(text)


@pytest.mark.slow
def test_the_files_that_paddlex_publishes_are_read(test_data):
    def real(name):
        return read_preprocess((test_data / "models" / name / "inference.yml").read_bytes())

    assert real("graph_only/ppocr_v5_server_rec")["resize"] == "pad"
    assert real("graph_only/ppocr_v5_mobile_det")["color"] == "BGR"
    assert real("lcnet_textline_ori")["std"] == [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    "text",
    [
        "#" * 3_000_000,
        "[" * 1000,
        "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    ids=["size", "depth", "aliases"],
)
def test_a_file_past_the_limits_is_refused(text):
    with pytest.raises(UserError, match="the limit of"):
        read_preprocess(text)

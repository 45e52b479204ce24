"""PP-OCR's models, from Paddle's files to the emulator."""

import json
import shutil
import tarfile

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageFont

from htpforge.samples.store import read_samples
from support import REPO
from support.release import run_example
from support.repo import Repo, new_repo
from support.toolchain import run_in_stock_ort

pytestmark = pytest.mark.slow

LINE = {"resize": "pad", "color": "BGR", "mean": 0.5, "std": 0.5}
PAGE = {"color": "BGR", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


# The last column is what min-max calibration with ONNX Runtime's tools reaches on the same samples.
@pytest.mark.parametrize(
    ("model", "size", "images", "preprocess", "standard_db"),
    [
        ("ppocr_v2_cls", [48, 192], "lines", LINE, {"w8a8": 26.8, "w8a16": 34.3}),
        ("ppocr_v4_rec", [48, 320], "lines", LINE, {"w8a8": 12.4, "w8a16": 25.9}),
        ("ppocr_v4_det", [320, 320], "pages", PAGE, {"w8a8": 2.4, "w8a16": 16.9}),
        ("lcnet_textline_ori", [80, 160], "lines", None, {}),
    ],
)
def test_a_model_is_within_3_db_of_the_standard_route_and_its_wrapper_agrees(
    test_data, tmp_path, model, size, images, preprocess, standard_db
):
    stages = {
        "convert": {"uses": "paddle_to_onnx", "inputs": {"model": str(test_data / "models" / model)}},
        "simplify": {"uses": "simplify", "with": {"shapes": {"x": [1, 3, *size]}}},
        "samples": {
            "uses": "samples",
            "inputs": {"data": str(test_data / "images" / images)},
            "with": {"preprocess": preprocess} if preprocess else {},
        },
        "calibrate": {"uses": "calibrate", "with": {"precision": "${matrix.precision}"}},
        "codegen": {"uses": "qnn_codegen"},
        "compile": {"uses": "htp_compile", "with": {"soc": "SM8650"}},
        "verify": {"uses": "verify", "with": {"min_sqnr_db": -3}},
    }
    for before, name in zip(stages, list(stages)[1:], strict=False):
        stages[name]["needs"] = [before]
    matrix = {"precision": ["w8a8", "w8a16"]}
    repo = new_repo(tmp_path, json.dumps({"version": 1, "matrix": matrix, "stages": stages}))
    repo.doit()

    holdout = read_samples(repo.artifact("samples/samples")).holdout
    session = onnxruntime.InferenceSession(repo.artifact("simplify/model.onnx"))
    for precision in matrix["precision"]:
        (output,) = repo.json(f"verify/{precision}/accuracy.json")["graphs"][0]["outputs"]
        assert output["sqnr_db"] >= standard_db.get(precision, 13) - 3
        feed = holdout[holdout.sources.index(output["worst_sample"]["source"])]
        (expected,) = session.run(None, feed)
        (result,) = run_in_stock_ort(repo.artifact(f"compile/{precision}/model_ctx.onnx"), [feed])
        sqnr_db = 10 * np.log10(np.sum(expected**2) / np.sum((expected - result[output["name"]]) ** 2))
        assert sqnr_db == pytest.approx(output["worst_sample"]["sqnr_db"], abs=0.1)


def test_the_ppocr_example_releases_three_models_for_several_chips_with_the_dictionary(test_data, tmp_path):
    leftovers = shutil.ignore_patterns("artifacts", ".*", "*.lock")
    repo = Repo(shutil.copytree(REPO / "examples/ppocr", tmp_path / "ppocr", ignore=leftovers))
    models = {"det": "ppocr_v4_det", "cls": "lcnet_textline_ori", "rec": "ppocr_v4_rec"}
    folders = [f"{name}={test_data / 'models' / folder}" for name, folder in models.items()]
    quick = ["socs=SM8550,SM8650", "page_size=160", "recipe=fast", "verify_limit=1", "min_sqnr_db=5"]
    repo.doit(*folders, f"images={test_data / 'images'}", *quick)

    with tarfile.open(repo.artifact("release/ppocr.tar.gz")) as bundle:
        names = bundle.getnames()
        (dictionary,) = (bundle.extractfile(n).read() for n in names if n.endswith("files/dictionary.txt"))
    binaries = {"/".join(name.split("/")[-3:-1]) for name in names if name.endswith("/context.bin")}
    prefixes = ("det/", "cls/", "rec/320-", "rec/640-")
    assert binaries == {prefix + soc for prefix in prefixes for soc in ("SM8550", "SM8650")}
    assert dictionary == (test_data / "models/ppocr_v4_rec/ppocr_keys_v1.txt").read_bytes()

    shutil.unpack_archive(repo.artifact("release/ppocr.tar.gz"), tmp_path / "app", filter="data")
    page = Image.new("RGB", (320, 320), "white")
    for top, line in ((60, "Open today"), (200, "Gate 42")):
        ImageDraw.Draw(page).text((30, top), line, "black", ImageFont.load_default(44))
    page.save(tmp_path / "page.png")
    read = run_example(tmp_path / "app", "read_text.py", tmp_path / "page.png")
    assert read.replace(" ", "").split() == ["Opentoday", "Gate42"]

import functools
import hashlib
import http.server
import json
import shutil
import tarfile
import threading
import tomllib

import jsonschema
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from htpforge.pipeline.document import read
from htpforge.pipeline.problems import Problems
from htpforge.pipeline.template import substitute
from htpforge.starter.editor_schema import editor_schema
from htpforge.starter.files import render_pipeline
from htpforge.starter.model import Model, choose_shapes
from support import REPO
from support.release import TINY_PIPELINE, htpforge, write_images, write_model
from support.repo import Repo

ROTATION = REPO / "examples" / "rotation"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "net.onnx")
    write_images(tmp_path / "images")
    return tmp_path


def init(capsys, *words, model="net.onnx", samples="images", fails=False):
    return htpforge(capsys, "init", model, "--soc", "sm8650", "--samples", samples, *words, fails=fails)


def stages(folder):
    return yaml.safe_load((folder / "pipeline.yaml").read_bytes())["stages"]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True], ids=["bundled", "PaddleOCR's"])
def test_a_model_folder_and_images_give_a_verified_bundle_with_no_file_edited(real, request, here, capsys):
    model, samples = ROTATION / "model", ROTATION / "samples"
    if real:
        data = request.getfixturevalue("test_data")
        model, samples = data / "models" / "lcnet_textline_ori", data / "images" / "lines"
    assert "CHECK" not in init(capsys, "--into", "new", model=model, samples=samples)
    Repo(here / "new").doit()
    [bundle] = (here / "new" / "artifacts" / "release").glob("*.tar.gz")
    assert "files/inference.yml" in htpforge(capsys, "check", bundle)
    assert bytes(model.parent) not in bundle.read_bytes() + (here / "new" / "pipeline.lock").read_bytes()


@pytest.mark.slow
def test_an_onnx_model_and_arrays_give_a_bundle_too(here, capsys):
    (here / "arrays").mkdir()
    for number, values in enumerate(np.random.default_rng(0).uniform(-1, 1, (12, 3, 8, 12))):
        np.save(here / "arrays" / f"{number}.npy", values.astype(np.float32))
    assert "net: x 1x3x8x12, for SM8650, SM8550." in init(
        capsys, "--soc", "SM8550,Snapdragon 8 Gen 3", samples="arrays"
    )
    Repo(here).doit()
    assert "verify/SM8550/context.bin" in htpforge(capsys, "check", "artifacts/release/net.tar.gz")


def test_a_free_size_is_asked_for_and_guessed_preprocessing_is_flagged(here, capsys):
    assert "Add --shape x=1x3x8x?" in init(capsys, fails=True)
    assert "CHECK `preprocess`" in init(capsys, "--shape", "1x3x8x16")
    assert "CHECK" in (here / "pipeline.yaml").read_text()
    assert "CHECK" not in init(
        capsys, "--shape", "x=1,3,8,16", "--preprocess", "{color: BGR}", "--into", "a/b"
    )
    assert stages(here / "a/b")["samples"] == {
        "uses": "samples",
        "needs": ["simplify"],
        "inputs": {"data": "../../images"},
        "with": {"preprocess": {"color": "BGR"}},
    }


def test_it_takes_an_archive_and_works_inside_the_models_own_folder(here, capsys, monkeypatch):
    with tarfile.open("model.tar", "w") as archive:
        archive.add(ROTATION / "model", "rotation_infer")
    assert "text_rotation: x 1x3x48x48" in init(capsys, model="model.tar")
    assert "with" not in stages(here)["release"]
    monkeypatch.chdir(shutil.copytree(ROTATION / "model", here / "model"))
    init(capsys, model=".", samples="../images")
    assert stages(here / "model")["convert"]["inputs"] == {"model": "inference.json"}


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ("PreProcess: {transform_ops: [{ResizeImage: {size: [160, 80]}}]}", [1, 3, 80, 160]),
        (
            "PreProcess: {transform_ops: [{ResizeImage: {resize_short: 256}}, {CropImage: {size: 224}}]}",
            [1, 3, 224, 224],
        ),
        ("PreProcess: {transform_ops: [{RecResizeImg: {image_shape: [3, 48, 320]}}]}", [1, 3, 48, 320]),
        ("PreProcess: {transform_ops: [{DetResizeForTest: {resize_long: 960}}]}", [1, 3, 960, 960]),
        ("Preprocess: [{type: Resize, target_size: [320, 640]}]", [1, 3, 320, 640]),
        (
            "Hpi: {backend_configs: {paddle_infer: {trt_dynamic_shapes: {img: [[], [4, 3, 64, 32]]}}}}",
            [1, 3, 64, 32],
        ),
    ],
)
def test_free_sizes_come_from_the_inference_yml(config, shape):
    assert choose_shapes(Model(True, {"x": [-1, 3, -1, -1]}, config_text=config.encode()), {}, {}) == {
        "x": shape
    }


def test_a_pinned_url_is_read_for_its_shapes_and_stays_a_url(here, capsys):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=here)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/net.onnx"
        pinned = f"{url}#sha256={hashlib.sha256((here / 'net.onnx').read_bytes()).hexdigest()}"
        try:
            assert "htpforge pin" in init(capsys, model=url, fails=True)
            assert "net: x 1x3x8x8" in init(capsys, "--shape", "1x3x8x8", model=pinned)
        finally:
            server.shutdown()
    assert stages(here)["simplify"]["inputs"] == {"model": pinned}


def test_existing_files_keep_all_that_they_held(here, capsys):
    theirs = {
        "pyproject.toml": b'[project]\r\nname = "app"',
        ".gitignore": b"*.o\nartifacts/",
        "pipeline.schema.json": b"{}",
    }
    for name, content in theirs.items():
        (here / name).write_bytes(content)
    assert "added to  pyproject.toml" in init(capsys, "--shape", "1x3x8x8")
    assert all((here / name).read_bytes().startswith(content) for name, content in theirs.items())
    assert (here / ".gitignore").read_text().split() == ["*.o", "artifacts/", "/.htpforge/"]
    assert (here / "pipeline.schema.json").read_bytes() == b"{}"
    settings = tomllib.loads((here / "pyproject.toml").read_text())
    assert settings == {"project": {"name": "app"}, "tool": {"doit": {"loader": "htpforge"}}}


@pytest.mark.parametrize(
    ("existing", "words", "said"),
    [
        ({"pipeline.yaml": "mine"}, [], "init overwrites nothing"),
        ({"dodo.py": ""}, [], "doit would no longer read it"),
        ({"artifacts/mine.txt": ""}, [], "artifacts holds files"),
        ({"pyproject.toml": "[tool.doit]\nverbosity = 2"}, [], "its own settings for doit"),
        ({"pyproject.toml": "["}, [], "not valid TOML"),
        ({}, ["--soc", "SM865"], "Did you mean SM8650?"),
        ({}, ["--shape", "1x4x8x8"], "does not fit x, which is 1x3x8x?"),
        ({}, ["--shape", "big"], "cannot be read"),
        ({}, ["--shape", "y=1"], "no input y"),
        ({}, ["--preprocess", "{resize: padd}"], "Did you mean pad?"),
        ({}, ["--samples", "nowhere"], "nowhere: there is no such"),
        ({}, ["--samples", "."], "holds the repo itself"),
        ({"notes/a.txt": ""}, ["--samples", "notes"], "holds no samples"),
        ({"net.onnx": "version https://git-lfs"}, [], "Git LFS pointer"),
    ],
)
def test_what_cannot_work_is_refused_with_nothing_written(here, capsys, existing, words, said):
    for name, text in existing.items():
        (here / name).parent.mkdir(exist_ok=True)
        (here / name).write_text(text)
    before = files(here)
    assert said in init(capsys, "--shape", "1x3x8x8", *words, fails=True)
    assert files(here) == before


@given(
    st.text("ab01 .,:#'\"{}[]$*&!-é字😀", min_size=1, max_size=8).filter(lambda text: text.strip("."))
    | st.sampled_from(["no", "1e3", "${x}", "$${x}"])
)
def test_any_name_of_a_folder_or_an_input_stays_text(text):
    facts = {"preprocess": None, "preprocess_note": "", "precision": "w8a16", "config": None, "samples": "s"}
    shapes = {text.replace("$", "_"): [1]}
    written = render_pipeline(name="n", socs=["SM8650"], is_paddle=False, model=text, shapes=shapes, **facts)
    problems = Problems()
    stage = substitute(read(written.encode(), problems)["stages"]["simplify"], {}, (), problems)
    assert (stage["inputs"], stage["with"]) == ({"model": text}, {"shapes": shapes})


def test_the_schema_line_names_a_local_file_that_knows_the_stages_options(here, capsys):
    init(capsys, "--shape", "1x3x8x8", "--soc", "SM8550")
    text = (here / "pipeline.yaml").read_text()
    schema = json.loads(
        (here / text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")).read_bytes()
    )
    assert '"$ref": "http' not in json.dumps(schema)
    jsonschema.validate(yaml.safe_load(text), schema)
    for wrong in (
        text.replace("min_sqnr_db", "min_snr"),
        text.replace("precision: w8a16", "precision: int8"),
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(wrong), schema)


def test_an_editor_accepts_substitutions_where_numbers_and_choices_belong():
    jsonschema.validate(yaml.safe_load(TINY_PIPELINE.replace("1.10", '"1.10"')), editor_schema())
    for path in [REPO / "pipeline.yaml", *REPO.glob("examples/*/pipeline.yaml")]:
        jsonschema.validate(yaml.safe_load(path.read_bytes()), editor_schema())


@pytest.mark.parametrize(("socs", "fitted_to"), [("sm8450,sm8350", "SM8450"), ("sm8450,sm8650", None)])
def test_calibration_is_fitted_to_old_chips_if_there_are_no_others(socs, fitted_to, here, capsys):
    htpforge(capsys, "init", "net.onnx", "--soc", socs, "--samples", "images", "--shape", "x=1x3x8x8")
    assert stages(here)["calibrate"]["with"].get("soc") == fitted_to

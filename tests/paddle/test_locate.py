import pickle
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from htpforge import UserError
from htpforge.paddle.convert import convert
from htpforge.paddle.locate import locate, related
from support.paddle import weights_file
from support.paddle_models import legacy_classifier, pir_classifier

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4692937\n"
either_format = pytest.mark.parametrize("write", [pir_classifier, legacy_classifier])


def refusal(path):
    with pytest.raises(UserError) as error:
        convert(path)
    return str(error.value)


def pack(folder, archive, mode="w"):
    with tarfile.open(archive, mode) as tar:
        tar.add(folder, "ch_PP-OCRv4_cls_infer")
    return archive


@either_format
@pytest.mark.parametrize("prefix", ["inference", "model", "my model.v2"])
def test_a_folder_any_of_its_files_and_an_archive_give_the_same_model(write, prefix, tmp_path):
    folder = tmp_path / "outer" / "model"
    graph = write(folder, prefix)
    (folder / f"._{graph.name}").write_bytes(b"\0\5\26\7")
    (folder / "config.json").write_text("{}")
    (folder / f"{prefix}.pdiparams.info").write_bytes(b"never read")
    tar, gzipped = pack(folder, tmp_path / "model.tar"), pack(folder, tmp_path / "model.tar.gz", "w:gz")
    nameless = shutil.copy(tar, tmp_path / "download")
    paths = [folder, folder.parent, graph.with_suffix(".pdiparams"), folder / prefix, tar, gzipped, nameless]
    assert [convert(path) for path in paths] == [convert(graph)] * len(paths)


def test_the_names_of_paddle_1_are_found(tmp_path):
    graph = legacy_classifier(tmp_path)
    expected = convert(graph)
    graph.rename(tmp_path / "__model__")
    graph.with_suffix(".pdiparams").rename(tmp_path / "__params__")
    assert convert(tmp_path) == expected


def test_json_wins_where_an_export_holds_both_formats(tmp_path):
    legacy_classifier(tmp_path)
    graph = pir_classifier(tmp_path)
    assert locate(tmp_path).graph == graph


def test_the_content_and_not_the_name_tells_the_format(tmp_path):
    graph = pir_classifier(tmp_path)
    expected = convert(graph)
    graph.write_bytes(b"\xef\xbb\xbf" + graph.read_bytes() + b"\r\n")
    assert convert(graph.rename(graph.with_suffix(".pdmodel"))) == expected


@either_format
def test_every_file_that_is_read_beside_a_given_one_is_related_to_it(write, tmp_path):
    graph = write(tmp_path, "model")
    (tmp_path / "inference.yml").touch()
    for given in (graph, graph.with_suffix(".pdiparams")):
        files = locate(given)
        assert {files.graph, files.weights, files.config} <= {given, *related(given)}


def test_locating_imports_nothing_heavy():
    script = "import sys, htpforge.paddle.locate; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_several_models_are_listed(tmp_path):
    pir_classifier(tmp_path / "det")
    legacy_classifier(tmp_path / "rec")
    assert "several models: det/inference.json, rec/inference.pdmodel" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        ([], "nowhere", "nowhere does not exist"),
        ([], "", "holds no Paddle inference model"),
        (["best_accuracy.pdparams", "best_accuracy.pdopt"], "", "holds a training checkpoint"),
        (["best.pdparams"], "best.pdparams", "is a training checkpoint"),
        (["inference.pdiparams"], "", "inference.json or inference.pdmodel is missing"),
        (["inference.pdiparams"], "inference.pdiparams", "has no inference.json or inference.pdmodel"),
        (["det.tar"], "", "To use the archive det.tar, give its own path"),
        (["det.onnx"], "det.onnx", "Give it to the simplify stage"),
        (["inference.json"], "", "it is empty"),
    ],
)
def test_what_is_not_a_model_is_told_for_what_it_is(files, given, words, tmp_path):
    for name in files:
        (tmp_path / name).touch()
    assert words in refusal(tmp_path / given)


@either_format
@pytest.mark.parametrize("part", ["graph", "weights"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LFS_POINTER, "is a Git LFS pointer"),
        (b"<!DOCTYPE html><title>404</title>", "is a web page"),
        (pickle.dumps({"conv.weight": [1.0]}), "is a pickle, such as a training checkpoint"),
    ],
)
def test_a_stand_in_for_a_file_is_named(write, part, content, words, tmp_path):
    file = getattr(locate(write(tmp_path)), part)
    file.write_bytes(content)
    assert f"{file} {words}" in refusal(tmp_path)


def test_an_lfs_pointer_for_an_archive_is_named(tmp_path):
    (tmp_path / "det.tar").write_bytes(LFS_POINTER)
    assert "det.tar is a Git LFS pointer" in refusal(tmp_path / "det.tar")


def test_an_error_inside_an_archive_names_the_archive(tmp_path):
    pir_classifier(tmp_path / "model").with_suffix(".pdiparams").unlink()
    archive = pack(tmp_path / "model", tmp_path / "model.tar")
    assert f"{archive}/ch_PP-OCRv4_cls_infer/inference.pdiparams is missing" in refusal(archive)


@either_format
@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(2, 5), (2, 3, 3, 3)], "conv2d_10.w_0 should be float32[2, 4], but the file has float32[2, 5]"),
        ([(2, 4)], "or the file is truncated: it holds 1 tensors, and the graph has 2 parameters"),
        ([(2, 4), (2, 3, 3, 3), (1,)], "it holds 3 tensors, and the graph has 2 parameters"),
    ],
)
def test_weights_of_another_model_do_not_fit(write, shapes, words, tmp_path):
    arrays = {str(i): np.zeros(shape, np.float32) for i, shape in enumerate(shapes)}
    write(tmp_path).with_suffix(".pdiparams").write_bytes(weights_file(arrays))
    message = refusal(tmp_path)
    assert "do not fit the graph" in message
    assert words in message

import shutil
import threading
import unicodedata
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import parser

from htpforge import UserError
from htpforge.errors import BuildWarning
from htpforge.samples.collect import collect, split
from htpforge.samples.input_list import listed_files
from htpforge.samples.inputs import ModelInput, model_inputs
from htpforge.samples.reader import Reader

IMAGE = ModelInput("x", np.dtype("float32"), (1, 2, 3, 4), channel_first=True)
IDS = ModelInput("in:ids", np.dtype("int64"), (1, 3))
VALUES = np.arange(24, dtype=np.float32).reshape(IMAGE.shape)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def run(tmp_path):
    def run(data, inputs=(IMAGE,), reader=None, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return collect(tmp_path / "out", Reader(inputs, **reader or {}), data, **options)

    return run


def fill(folder, count):
    for number in range(count):
        np.save(folder / f"{number:02}.npy", VALUES + number)
    return folder


def test_every_fourth_sample_by_name_is_held_out_and_stray_files_do_not_count(run, data):
    for stray in (".DS_Store", "._00.npy", "Thumbs.db", "labels.csv"):
        (data / stray).write_bytes(b"junk")
    found = run(fill(data, 9))
    assert found.holdout.sources == ["03.npy", "07.npy"]
    assert len(found.calibration) == 7
    np.testing.assert_array_equal(found.holdout[1]["x"], VALUES + 7)
    assert (found.preprocess, found.random) == (None, False)


@given(st.integers(2, 200), st.floats(0.001, 0.999))
def test_a_split_uses_each_sample_once_and_leaves_neither_side_empty(count, fraction):
    calibration, holdout = split(range(count), fraction)
    assert sorted(calibration + holdout) == list(range(count))
    assert calibration and holdout
    assert abs(len(holdout) - count * fraction) < 1.1


def test_a_holdout_folder_replaces_the_split_and_limit_spreads_over_both(run, data, tmp_path):
    (tmp_path / "test").mkdir()
    found = run(fill(data, 6), holdout=fill(tmp_path / "test", 2), limit=3)
    assert found.calibration.sources == ["00.npy", "02.npy", "04.npy"]
    assert len(found.holdout) == 2


def test_an_archive_is_read_like_its_folder(run, data, tmp_path):
    shutil.make_archive(tmp_path / "packed", "zip", fill(data, 4))
    assert run(tmp_path / "packed.zip").holdout.sources == ["03.npy"]


def test_the_batch_axis_may_be_left_out_and_doubles_become_floats(run, data):
    np.save(data / "a.npy", np.asfortranarray(VALUES[0], ">f8"))
    got = run(data, holdout_fraction=0).calibration[0]["x"]
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, VALUES)


def test_an_npz_feeds_several_inputs_by_name(run, data):
    np.savez(data / "a.npz", **{"in:ids": np.array([5, 6, 7], np.int32), "x": VALUES, "label": 1})
    got = run(data, [IMAGE, IDS], holdout_fraction=0).calibration[0]
    assert (got["in:ids"].dtype, got["in:ids"].tolist()) == (np.int64, [[5, 6, 7]])
    np.savez(data / "b.npz", ids=[5, 6, 7], x=VALUES)
    with pytest.raises(UserError, match="b.npz: it has no array for input 'in:ids'"):
        run(data, [IMAGE, IDS])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (VALUES.transpose(0, 2, 3, 1), r"its shape is \[1, 3, 4, 2\].*\n.*source model's layout"),
        (VALUES.astype(np.uint8), "it holds uint8"),
        (np.where(VALUES == 5, np.nan, VALUES), r"input 'x' holds NaN at \[0, 0, 1, 1\]"),
        (np.full(IMAGE.shape, 1e300), "out of range for float32"),
        (np.array([{}]), "pickled Python objects"),
    ],
)
def test_a_bad_array_is_named(run, data, array, message):
    np.save(fill(data, 2) / "bad.npy", array)
    with pytest.raises(UserError, match=f"bad.npy: .*{message}"):
        run(data)


@given(st.sampled_from(["npy", "npz"]), st.integers(0, 220), st.binary(max_size=3), st.booleans())
def test_a_damaged_array_is_read_or_named(tmp_path, ending, position, junk, truncate):
    path = tmp_path / f"a.{ending}"
    (np.save if ending == "npy" else np.savez)(path, VALUES)
    whole = path.read_bytes()
    path.write_bytes(whole[:position] + junk + (b"" if truncate else whole[position + len(junk) :]))
    try:
        assert Reader([IMAGE]).read(path, path.name)["x"].shape == IMAGE.shape
    except UserError as error:
        assert path.name in error.message


def test_too_few_samples_are_refused(run, data):
    with pytest.raises(UserError, match="data: it holds no samples"):
        run(data)
    with pytest.raises(UserError, match="one sample cannot both"):
        run(fill(data, 1))


def test_random_samples_come_only_on_request_and_are_flagged(run):
    with pytest.raises(UserError, match="no samples to read"):
        run(None)
    found = run(None, [IMAGE, IDS], random=4)
    assert found.random
    assert set(found.holdout[0]["in:ids"].flat) <= {0, 1}
    assert not np.array_equal(found.calibration[0]["x"], found.calibration[1]["x"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_input_list_names_channel_last_float_files(run, data, encoding):
    VALUES.transpose(0, 2, 3, 1).tofile(data / "a b.raw")
    np.array([5, 6, 7], np.float32).tofile(data / "ids.raw")
    text = '#last_layer\r\n%out\r\nin:ids:=ids.raw x:="a b.raw"\r\n\r\n"a b.raw" .\\ids.raw'
    (data / "input_list.txt").write_bytes(text.encode(encoding))
    found = run(data / "input_list.txt", [IMAGE, IDS])
    for feed in (found.calibration[0], found.holdout[0]):
        np.testing.assert_array_equal(feed["x"], VALUES)
        assert feed["in:ids"].tolist() == [[5, 6, 7]]
    assert {data / "a b.raw", data / "ids.raw"} <= set(listed_files(data / "input_list.txt"))


def test_raw_files_in_the_inputs_own_type_need_asking_for(run, data):
    np.array([5, 6, 7], np.int64).tofile(data / "a b.raw")
    (data / "input_list.txt").write_text("a b.raw\n" * 2)
    with pytest.raises(UserError, match="input_list.txt:1: a b.raw: it has 24 bytes.*takes 12"):
        run(data, [IDS])
    assert run(data, [IDS], {"raw_dtype": "native"}).holdout[0]["in:ids"].tolist() == [[5, 6, 7]]


def test_a_folders_input_list_may_not_reach_outside_the_folder(run, data):
    VALUES.tofile(data.parent / "a.raw")
    (data / "input_list.txt").write_text("../a.raw\n" * 2)
    with pytest.raises(UserError, match="would go unnoticed"):
        run(data)


def test_a_function_prepares_any_file_and_its_failure_names_the_file(run, data):
    def tokenize(path, shapes):
        return np.resize([int(word) for word in path.read_text().split()], shapes["in:ids"])

    (data / "a.txt").write_text("1 2")
    (data / "b.txt").write_text("3")
    found = run(data, [IDS], {"preprocess": tokenize})
    assert found.calibration[0]["in:ids"].tolist() == [[1, 2, 1]]
    assert found.preprocess["function"] == "test_collect.py:tokenize"
    (data / "c.txt").write_text("three")
    with pytest.raises(
        UserError, match=r"c.txt: test_collect.py:tokenize failed at line \d+ with ValueError"
    ):
        run(data, [IDS], {"preprocess": tokenize})


def test_an_input_is_channel_first_if_it_reaches_a_pool_in_its_own_order():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[1, 3, 3, 3] a, float[1, 3, 3, 3] b) => (float[1, 3, 1, 1] y) {
            t = Transpose <perm = [0, 3, 1, 2]> (b)
            s = Add (a, t)
            y = GlobalAveragePool (s)
        }""")
    assert [found.channel_first for found in model_inputs(model)] == [True, False]


def test_the_files_are_the_same_on_any_number_of_threads(run, data, tmp_path, monkeypatch):
    fill(data, 21)
    written = []
    for threads in (1, 4):
        monkeypatch.setattr("htpforge.samples.collect.thread_count", lambda _, threads=threads: threads)
        run(data)
        written.append({path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")})
    assert len(written[0]) == 22
    assert written[0] == written[1]


def test_a_users_function_is_called_on_the_stages_own_thread(run, data, monkeypatch):
    monkeypatch.setattr("htpforge.samples.collect.thread_count", lambda _: 4)
    threads = set()

    def prepare(path):
        threads.add(threading.current_thread())
        return np.load(path)

    run(fill(data, 6), reader={"preprocess": prepare})
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("name", ["a.npy", "a.png", "a.raw", "input_list.txt"])
def test_a_git_lfs_pointer_is_named_as_one(run, data, name):
    (data / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 96\n")
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
        run(data, holdout_fraction=0)


@pytest.mark.parametrize(("saved", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_input_list_works_in_an_archives_top_folder_and_keys_any_name(run, data, tmp_path, saved, listed):
    file = data / unicodedata.normalize(saved, "my café.raw")
    np.moveaxis(VALUES, 1, -1).tofile(file)
    (data / "input_list.txt").write_text(unicodedata.normalize(listed, "my café.raw\n"), encoding="utf-8")
    archive = shutil.make_archive(tmp_path / "samples", "tar", tmp_path, "data")
    np.testing.assert_array_equal(run(tmp_path / archive, holdout_fraction=0).calibration[0]["x"], VALUES)
    assert file in listed_files(data / "input_list.txt")


@pytest.mark.parametrize("read_as", ["source", "channel_last"])
@pytest.mark.parametrize("saved_as", ["source", "channel_last"])
def test_raw_images_in_the_other_layout_are_caught(run, data, saved_as, read_as):
    image = np.float32(np.cumsum(np.cumsum(np.random.default_rng(0).normal(size=(1, 3, 24, 32)), 2), 3))
    np.ascontiguousarray(image if saved_as == "source" else np.moveaxis(image, 1, -1)).tofile(data / "a.raw")
    wanted = [ModelInput("x", image.dtype, image.shape, channel_first=True)]
    with warnings.catch_warnings(record=True, action="always", category=BuildWarning) as caught:
        found = run(data, wanted, {"raw_layout": read_as}, holdout_fraction=0)
    assert [f"set `raw_layout: {saved_as}`" in str(w.message) for w in caught] == [True] * (
        saved_as != read_as
    )
    assert found.preprocess["raw_layout"] == read_as


def test_too_many_random_bytes_are_refused_before_any_is_made(run):
    with pytest.raises(UserError, match="The limit is 8"):
        run(None, [ModelInput("x", np.dtype("float32"), (1, 3, 2048, 2048))], random=1000)

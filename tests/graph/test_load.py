import contextlib

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.graph.simplify import simplify
from htpforge.model.io import external_files, load
from support.graph import model

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"


def small():
    body = """c = Conv<pads=[1,1,1,1]>(x, w) m = Mul(c, a) r = Relu(m) p = MaxPool<kernel_shape=[2,2]>(r)
              f = Reshape(p, flat) y = Softmax<axis=1>(f)"""
    return model("float[1,1,4,4] x", body, w=(2, 1, 3, 3), a=2.0, flat=[1, -1])


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    onnx.save(small(), path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(proto.SerializeToString())


def test_external_data_gives_the_same_bytes_as_one_file(external):
    assert simplify(external).SerializeToString() == simplify(small()).SerializeToString()
    assert external_files(external) == [external.with_name("net.data")]


@pytest.mark.parametrize(("kind", "size"), [("FLOAT", 20), ("BFLOAT16", 10), ("BOOL", 5), ("INT4", 3)])
def test_external_data_without_a_length_takes_what_its_type_needs(external, kind, size):
    proto = onnx.load(external)
    tensor = proto.graph.initializer.add(name="extra", dims=[5], data_type=getattr(onnx.TensorProto, kind))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="extra.data")
    external.write_bytes(proto.SerializeToString())
    external.with_name("extra.data").write_bytes(bytes(64))
    assert len(load(external).graph.initializer[-1].raw_data) == size


def test_a_folder_with_one_model_stands_for_it(external):
    assert simplify(external.parent) == simplify(external)
    external.with_name("other.onnx").touch()
    with pytest.raises(UserError, match="net.onnx, other.onnx"):
        simplify(external.parent)


def test_a_model_and_its_data_may_be_links_into_one_store(external, tmp_path):
    for name in ("net.onnx", "net.data"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert simplify(tmp_path / "snapshot" / "net.onnx") == simplify(external)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_stays_inside_the_models_folder(external, tmp_path, way):
    outside = external.with_name("net.data").rename(tmp_path / "net.data")
    external.with_name("link").symlink_to(outside)
    relocate(external, {"parent": "../net.data", "absolute": str(outside), "link": "link"}[way])
    for read in (simplify, external_files):
        with pytest.raises(UserError, match="not a file inside the model's folder"):
            read(external)


@pytest.mark.parametrize(
    ("data", "words"), [(None, "does not exist"), (b"1234", "truncated"), (LFS, "Git LFS")]
)
def test_bad_external_data_is_named(external, data, words):
    file = external.with_name("net.data")
    file.unlink() if data is None else file.write_bytes(data)
    with pytest.raises(UserError, match=f"net.data.*{words}"):
        simplify(external)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (small().SerializeToString()[:200], "truncated"),
        (b"PK\x03\x04rest", "PyTorch checkpoint"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"just some text", "not an ONNX model"),
    ],
    ids=["missing", "empty", "lfs", "truncated", "zip", "html", "text"],
)
def test_a_bad_file_is_told_for_what_it_is(tmp_path, data, words):
    path = tmp_path / "net.onnx"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(UserError) as caught:
        simplify(path)
    assert str(path) in str(caught.value) and words in str(caught.value)


def test_a_paddle_model_is_sent_to_its_own_stage(tmp_path):
    (tmp_path / "inference.json").write_text("{}")
    (tmp_path / "inference.pdiparams").touch()
    for path in (tmp_path, tmp_path / "inference.json"):
        with pytest.raises(UserError, match="paddle_to_onnx"):
            simplify(path)


def test_weights_that_do_not_fit_their_shape_are_named():
    source = small()
    source.graph.initializer[0].dims[0] = 10**12
    with pytest.raises(UserError, match="data of w does not fit"):
        simplify(source)


def test_a_tensor_that_nothing_makes_is_named():
    with pytest.raises(UserError, match="reads ghost"):
        simplify(model("float[4] x", "y = Add(x, ghost)"))


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_gives_a_model_or_a_clear_error(tmp_path_factory, data):
    damaged = bytearray(small().SerializeToString())
    places = st.integers(0, len(damaged) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), min_size=1, max_size=2)):
        damaged[place] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(damaged[: data.draw(st.none() | places)])
    with contextlib.suppress(UserError):
        onnx.checker.check_model(simplify(path))

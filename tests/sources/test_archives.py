import io
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.sources.archives import unpack


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


@pytest.fixture(params=["a.tar", "a.tgz", "a.zip"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_files_come_out_as_they_went_in(archive, tmp_path):
    unpack(pack(archive, {"./model/é b.json": b"{}"}), tmp_path / "out")
    assert (tmp_path / "out/model/é b.json").read_bytes() == b"{}"


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{tmp}/escaped"])
def test_nothing_lands_outside_the_folder(archive, tmp_path, name):
    with pytest.raises(UserError, match="outside the archive's folder"):
        unpack(pack(archive, {name.format(tmp=tmp_path): b"x"}), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


def test_links_are_refused(tmp_path):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, ".."
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(UserError, match="'link' is a link"):
        unpack(tmp_path / "a.tar", tmp_path / "out")


def test_unpacking_stops_before_the_size_limit_is_passed(archive, tmp_path):
    with pytest.raises(UserError, match="more than 1,500 bytes"):
        unpack(pack(archive, {"a": bytes(1000), "b": bytes(1000)}), tmp_path / "out", max_bytes=1500)
    assert not (tmp_path / "out/b").exists()


@given(st.floats(0, 0.99))
def test_an_archive_that_is_cut_short_never_gives_a_short_file(archive, tmp_path_factory, share):
    content = bytes(range(256)) * 40
    whole = pack(archive, {"a": content}).read_bytes()
    archive.write_bytes(whole[: int(len(whole) * share)])
    out = tmp_path_factory.mktemp("out")
    try:
        unpack(archive, out)
    except UserError as error:
        assert archive.name in error.message
    else:
        assert (out / "a").read_bytes() == content

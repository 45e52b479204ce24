import hashlib
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.release.archive import read_seal, write_archive
from support.release import members_of

names = st.text("abé字 -", min_size=1, max_size=150)
contents = st.builds(lambda piece, times: piece * times, st.binary(max_size=40), st.integers(0, 4000))


@given(st.dictionaries(names, contents, max_size=4))
def test_what_goes_in_comes_out_in_order(tmp_path_factory, members):
    path = tmp_path_factory.mktemp("archive") / "a.tar.gz"
    write_archive(path, members)
    assert list(members_of(path).items()) == list(members.items())
    assert read_seal(path) == "intact"


def test_the_bytes_are_those_of_format_version_1_whatever_the_files_own_mode_and_time(tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(range(256)) * 600)
    file.chmod(0o700)
    write_archive(tmp_path / "a.tar.gz", {"a": b"text", "wörter/" + "long" * 30: file})
    assert (
        hashlib.sha256((tmp_path / "a.tar.gz").read_bytes()).hexdigest()
        == "a5c4de76ff6f9c3fc3adccc7c8aff1da4ab1692dd6b7d744cf3cdc45d4042c1f"
    )


def test_gzip_and_tar_unpack_it_without_a_word(tmp_path):
    write_archive(tmp_path / "a.tar.gz", {"b/c": b"x" * 200_000})
    done = subprocess.run(
        "gzip -t a.tar.gz && tar xzf a.tar.gz", shell=True, cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert (tmp_path / "b" / "c").read_bytes() == b"x" * 200_000


@pytest.mark.parametrize("added", [b"\0", b"\x1f\x8b"])
def test_bytes_added_at_the_end_break_the_seal(tmp_path, added):
    write_archive(path := tmp_path / "a.tar.gz", {"a": b"text"})
    path.write_bytes(path.read_bytes() + added)
    assert read_seal(path) == "broken"

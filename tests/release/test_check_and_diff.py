import hashlib
import json
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.release.reading import check_bundle
from support.release import htpforge, members_of, repack, with_checksums
from support.repo import Repo

BINARY = "verify/SM8650/context.bin"
VERSION_1 = Path(__file__).with_name("version_1")


def refusal(path):
    with pytest.raises(UserError) as error:
        check_bundle(path)
    assert str(path) in error.value.message
    return error.value.message


def with_byte_changed(bundle, folder, place, bits):
    data = bytearray(bundle.read_bytes())
    data[place % len(data)] ^= bits
    (folder / "changed.tar.gz").write_bytes(data)
    return folder / "changed.tar.gz"


def test_a_whole_bundle_passes_packed_unpacked_and_packed_again(bundle, tmp_path, capsys):
    digest = hashlib.sha256(bundle.read_bytes()).hexdigest()
    assert f"{BINARY}: SM8650, QNN 2." in htpforge(capsys, "check", bundle, "--sha256", digest.upper())
    with tarfile.open(bundle) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    assert "OK: every file of tiny 1.10" in htpforge(capsys, "check", tmp_path / "unpacked")
    again = repack(tmp_path / "again.tar.gz", members_of(bundle))
    assert "packed these files again" in htpforge(capsys, "check", again)
    assert f"--sha256 says {digest}" in htpforge(capsys, "check", again, "--sha256", digest, fails=True)


@given(place=st.integers(0, 2**20), bits=st.integers(1, 255))
def test_any_changed_byte_fails(bundle, tmp_path, place, bits):
    refusal(with_byte_changed(bundle, tmp_path, place * 7919, bits))


@pytest.mark.parametrize("place", [0, 3, 4, 8, 9, 10, 25, 26, 90, 91, 92, 96, 200, 590, -9, -8, -1])
def test_so_does_one_in_a_header_or_in_padding(bundle, tmp_path, place):
    for bits in (0x01, 0x80):
        refusal(with_byte_changed(bundle, tmp_path, place, bits))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda m: m | {BINARY: m[BINARY][:-1] + b"!"}, f"{BINARY} has sha256"),
        (
            lambda m: with_checksums(m | {BINARY: m["verify/SM8550/context.bin"]}),
            "the manifest's provenance says",
        ),
        (lambda m: {name: data for name, data in m.items() if name != BINARY}, f"{BINARY} is missing"),
        (lambda m: m | {"../stray": b""}, "../stray is not listed"),
        (lambda m: m | {"./" + BINARY: m[BINARY]}, "is there twice"),
        (
            lambda m: m | {"manifest.json": m["manifest.json"].replace(b"SM8650", b"SM8750")},
            "manifest.json has",
        ),
        (lambda m: m | {"manifest.json": b"{"}, "manifest.json is not the file"),
        (lambda m: m | {"SHA256SUMS": m["SHA256SUMS"].replace(b"\n", b"\njunk\n", 1)}, "SHA256SUMS:2"),
        (lambda m: with_checksums(m | {"manifest.json": b"[]"}), "no release manifest"),
        (lambda m: with_checksums(m | {"manifest.json": b'{"manifest_version": 2}'}), "format version 2"),
        (lambda m: {"model.onnx": b""}, "it has no manifest.json"),
    ],
)
def test_a_changed_member_is_named(bundle, tmp_path, change, said):
    assert said in refusal(repack(tmp_path / "changed.tar.gz", change(members_of(bundle))))


@pytest.mark.parametrize("kept", [0, 5, 100, 70_000, -1])
def test_a_cut_download_is_told_for_what_it_is(bundle, tmp_path, kept):
    (tmp_path / "cut.tar.gz").write_bytes(bundle.read_bytes()[:kept])
    assert "cut short" in refusal(tmp_path / "cut.tar.gz")


@pytest.mark.slow
def test_diff_says_how_interface_size_accuracy_and_options_changed(repo, bundle, capsys):
    assert (
        htpforge(capsys, "diff", bundle, bundle.with_name("manifest.json"), "--exit-code")
        == "No differences.\n"
    )
    Repo(repo).edit("soc: [SM8650, SM8550]", "soc: [SM8650]")
    Repo(repo).doit("precision=w8a16")
    said = htpforge(capsys, "diff", bundle, "artifacts/release/tiny.tar.gz", "--exit-code", fails=True)
    assert "removed verify/SM8550 16" in said
    assert "verify/SM8650 8: input x: uint8 1x8x8x3 NHWC -> uint16 1x8x8x3 NHWC" in said
    assert "verify/SM8650 8: y sqnr_db: " in said
    assert "calibrate.precision: w8a8 -> w8a16" in said
    assert said.rstrip().endswith("tools.")


def test_a_manifest_of_version_1_still_opens_and_tools_and_sizes_are_compared(tmp_path, capsys):
    manifest = json.loads((VERSION_1 / "manifest.json").read_bytes())
    manifest["binaries"][0]["size"] *= 2
    manifest["provenance"]["predicate"]["runDetails"]["builder"]["version"]["onnxruntime-qnn"] = "9.0"
    (tmp_path / "new.json").write_text(json.dumps(manifest | {"a key from the future": 1}))
    said = htpforge(capsys, "diff", VERSION_1 / "manifest.json", tmp_path / "new.json")
    assert "bytes (+100.0%)" in said
    assert "onnxruntime-qnn: 2.7.0 -> 9.0" in said
    assert "Unchanged: interface, accuracy." in said


def test_a_renamed_binary_is_still_compared(tmp_path, capsys):
    manifest = json.loads((VERSION_1 / "manifest.json").read_bytes())
    binary = manifest["binaries"][0]
    binary |= {"size": 2 * binary["size"], "path": f"other/{binary['path']}", "name": "other"}
    (tmp_path / "new.json").write_text(json.dumps(manifest))
    assert "bytes (+100.0%)" in htpforge(capsys, "diff", VERSION_1 / "manifest.json", tmp_path / "new.json")

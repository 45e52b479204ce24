import hashlib
import json
import subprocess

import jsonschema
import numpy as np
import onnx
import pytest

from htpforge.runtime import cpu_session
from htpforge.schemas import load
from support.release import members_of
from support.repo import Repo
from support.toolchain import run_in_stock_ort


def manifest_of(bundle):
    return json.loads(members_of(bundle)["manifest.json"])


def test_the_bundle_holds_every_variants_binary_and_wrappers_and_the_extras(built, bundle):
    members = members_of(bundle)
    each = ["accuracy.json", "context.bin", "context.json", "model_ctx.16.onnx", "model_ctx.8.onnx"]
    variants = [f"verify/{soc}/{name}" for soc in ("SM8550", "SM8650") for name in each]
    examples = [f"examples/{name}" for name in ("Check.kt", "check.c", "qnn_loader.h", "run.py")]
    first = ["manifest.json", "SHA256SUMS", "README.md", *examples, "files/wörter.txt"]
    golden = [name for name in members if name.startswith("golden/")]
    assert list(members) == [*first, *golden, "include/graphs.h", *variants] and len(golden) >= 4
    assert (
        members["verify/SM8550/context.bin"] == (built / "artifacts/compile/SM8550/context.bin").read_bytes()
    )
    assert members["manifest.json"] == bundle.with_name("manifest.json").read_bytes()


def test_the_bundle_tells_neither_the_folder_nor_what_the_samples_look_like(built, bundle):
    assert b"data:image" in (built / "artifacts/verify/SM8650/accuracy.json").read_bytes()
    for private in (b"data:image", bytes(built), b"seconds"):
        assert private not in bundle.read_bytes()


def test_an_app_finds_its_graph_in_the_manifest_and_runs_it_without_htpforge(built, bundle, tmp_path):
    unpack = ["sh", "-c", 'tar xzf "$0" && sha256sum --check --strict SHA256SUMS', bundle]
    subprocess.run(unpack, cwd=tmp_path, check=True, capture_output=True)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    jsonschema.validate(manifest, load("manifest"))
    assert (manifest["name"], manifest["version"]) == ("tiny", "1.10")
    [binary] = [binary for binary in manifest["binaries"] if binary["soc"] == "SM8550"]
    [graph] = [graph for graph in binary["graphs"] if graph["inputs"][0]["source"]["shape"] == [1, 3, 8, 16]]
    [port] = graph["inputs"]
    assert (binary["arch"], port["dtype"], port["layout"], port["shape"]) == (
        "v73",
        "uint8",
        "NHWC",
        [1, 8, 16, 3],
    )
    assert abs(port["encoding"]["scale"] - 2 / 255) < 1e-4
    assert graph["preprocess"]["mean"] == [0.5] * 3
    assert graph["accuracy"]["outputs"][0]["sqnr_db"] > graph["accuracy"]["thresholds"]["min_sqnr_db"]

    feed = {"x": np.random.default_rng(0).uniform(-0.5, 0.5, (1, 3, 8, 16)).astype(np.float32)}
    [result] = run_in_stock_ort(tmp_path / graph["wrapper"], [feed])
    np.testing.assert_allclose(
        result["y"], cpu_session(onnx.load(built / "model.onnx")).run(None, feed)[0], atol=0.15
    )


def test_the_provenance_names_every_file_source_and_tool(built, bundle):
    statement, members = manifest_of(bundle)["provenance"], members_of(bundle)
    subjects = {each["name"]: each["digest"]["sha256"] for each in statement["subject"]}
    assert subjects == {name: hashlib.sha256(members[name]).hexdigest() for name in list(members)[2:]}
    model = hashlib.sha256((built / "model.onnx").read_bytes()).hexdigest()
    images, onnx = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert (images["name"], onnx) == ("images", {"name": "model.onnx", "digest": {"sha256": model}})
    tools = statement["predicate"]["runDetails"]["builder"]["version"]
    assert tools["numpy"] == np.__version__
    assert {"htpforge", "onnxruntime-qnn"} <= tools.keys()


def test_one_failed_gate_leaves_no_release_and_the_lock_as_it_was(repo, built):
    Repo(repo).edit("verify: {uses: verify,", "verify: {uses: verify, with: {min_sqnr_db: 99},")
    Repo(repo).doit(fails=True)
    assert Repo(repo).last("status")["release"] == "blocked"
    assert not (repo / "artifacts" / "release").exists()
    assert (repo / "pipeline.lock").read_bytes() == (built / "pipeline.lock").read_bytes()


def test_a_binary_that_no_stage_verified_is_refused(repo):
    Repo(repo).edit("    needs: [verify]\n", "    needs: [verify, other]\n")
    Repo(repo).edit(
        "  release:\n",
        "  other: {uses: htp_compile, needs: [codegen], gather: [width], with: {soc: SM8650}}\n  release:\n",
    )
    assert "other is not verified" in Repo(repo).doit(fails=True)


@pytest.mark.slow
def test_extras_may_be_folders_or_another_stages_outputs_but_may_not_collide(repo):
    for name in ("labels/deep/a.txt", "labels/.DS_Store", "other/WÖRTER.txt"):
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(name, encoding="utf-8")
    Repo(repo).edit(
        "files: [wörter.txt]}",
        "files: [labels]}\n    inputs: {files: {stage: calibrate, output: encodings}}",
    )
    Repo(repo).doit()
    extras = [each["path"] for each in manifest_of(repo / "artifacts/release/tiny.tar.gz")["files"]]
    assert extras == ["files/16/encodings.json", "files/8/encodings.json", "files/labels/deep/a.txt"]
    Repo(repo).edit("[labels]", "[wörter.txt, other/WÖRTER.txt]")
    assert "Two files would both be files/WÖRTER.txt" in Repo(repo).doit(fails=True)

"""What the app's team gets, used without htpforge."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from htpforge.qnn.sdk.library import find_libraries
from htpforge.release.app.guides import _as_text
from htpforge.runtime import cpu_session
from htpforge.samples.store import read_samples
from support import require
from support.models import sqnr_db
from support.release import run_example
from support.toolchain import run_in_stock_ort


def graph_of(unpacked):
    return json.loads((unpacked / "manifest.json").read_bytes())["binaries"][0]["graphs"][0]


def spoil(unpacked):
    golden = unpacked / next(iter(graph_of(unpacked)["golden"]["outputs"].values()))["file"]
    golden.write_bytes(golden.read_bytes()[::-1])


@pytest.mark.slow
def test_the_wrapper_binds_several_tensors_by_the_binarys_own_names(released, unpacked):
    graph, source = graph_of(unpacked), onnx.load(released / "model.onnx")
    wrapper = onnx.load(unpacked / graph["wrapper"]).graph
    [node] = [node for node in wrapper.node if node.op_type == "EPContext"]
    assert "io_name_overrides" not in {attribute.name for attribute in node.attribute}
    assert [*node.input, *node.output] == [port["name"] for port in graph["inputs"] + graph["outputs"]]
    assert [each.name for each in (*wrapper.input, *wrapper.output)] == ["z", "ids", "a", "y", "rows", "b"]
    feed = read_samples(released.artifact("samples/samples")).holdout[0]
    [found] = run_in_stock_ort(unpacked / graph["wrapper"], [feed])
    for name, expected in zip(("y", "rows", "b"), cpu_session(source).run(None, feed), strict=True):
        assert sqnr_db(expected, found[name]) > 25


@pytest.mark.slow
def test_the_python_example_checks_the_golden_pair_of_the_chip(unpacked):
    assert run_example(unpacked, "run.py", "--soc", "SM8550-AB").count("SM8550/model_ctx.onnx") == 3
    assert "no binary for SM8750" in run_example(unpacked, "run.py", "--soc", "SM8750", fails=True)
    spoil(unpacked)
    assert run_example(unpacked, "run.py", fails=True).count("DIFFERENT") == 1


@pytest.mark.slow
def test_so_does_the_c_example_with_the_header(unpacked):
    require(shutil.which("cc"), "install a C compiler")
    build = ["cc", "-Wall", "-Werror", "-Iinclude", "examples/check.c", "-o", "check", "-ldl"]
    subprocess.run(build, cwd=unpacked, check=True)

    def check(chip):
        env = {"LD_LIBRARY_PATH": str(find_libraries())}
        done = subprocess.run(["./check", chip], cwd=unpacked, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout.count("identical")

    assert (check("SM8650"), check("SM8750")) == ((0, 3), (1, 0))
    spoil(unpacked)
    assert check("SM8650") == (1, 2)


@pytest.mark.slow
def test_a_golden_input_is_a_sample_only_if_that_is_allowed(released, unpacked, tmp_path):
    assert graph_of(unpacked)["golden"]["input"] == "made_up"
    repo = released.copy(tmp_path / "repo")
    repo.edit("uses: verify,", "uses: verify, with: {golden: sample},")
    repo.doit()
    shutil.unpack_archive(repo.artifact("release/tiny.tar.gz"), unpacked, filter="data")
    graph, sample = graph_of(unpacked), read_samples(repo.artifact("samples/samples")).holdout[0]
    ids = graph["golden"]["inputs"][graph["inputs"][1]["name"]]
    assert np.fromfile(unpacked / ids["file"], ids["dtype"]).tolist() == sample["ids"].tolist()
    assert graph["golden"]["input"] == "sample" and "OK" in run_example(unpacked, "run.py")


@given(st.text("a_*[]()<>|&#`\\!~;", min_size=1))
def test_a_name_stays_text_in_the_readme(name):
    [inline] = MarkdownIt().enable("strikethrough").parseInline(_as_text(name))
    assert [(token.type, token.content) for token in inline.children] == [("text", name)]

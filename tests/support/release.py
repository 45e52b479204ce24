"""A tiny repo to release, and other tools that take its bundle apart and put it together."""

import hashlib
import io
import subprocess
import sys
import tarfile

import numpy as np

from htpforge.cli import main
from support.repo import new_repo

TINY_PIPELINE = """\
version: 1
name: tiny
vars: {precision: w8a8}
matrix:
  width: [8, 16]
  soc: [SM8650, SM8550]
stages:
  simplify:
    uses: simplify
    inputs: {model: model.onnx}
    with: {shapes: {x: [1, 3, 8, "${matrix.width}"]}}
  samples:
    uses: samples
    needs: [simplify]
    inputs: {data: images}
    with: {preprocess: {mean: 0.5, std: 0.5}}
  calibrate:
    uses: calibrate
    needs: [simplify, samples]
    with: {precision: "${vars.precision}", recipe: fast}
  codegen: {uses: qnn_codegen, needs: [calibrate]}
  compile:
    uses: htp_compile
    needs: [codegen]
    gather: [width]
    with: {soc: "${matrix.soc}"}
  verify: {uses: verify, needs: [compile]}
  release:
    uses: release
    needs: [verify]
    with: {version: 1.10, files: [wörter.txt]}
"""


def htpforge(capsys, *words, fails=False):
    """All that it printed."""
    status = main([str(word) for word in words])
    output = "".join(capsys.readouterr())
    assert bool(status) == fails, output
    return output


def run_example(unpacked, name, *words, fails=False):
    """What one of a bundle's Python examples printed, in a Python that cannot import htpforge."""
    start = (
        "import runpy, sys; sys.modules['htpforge'] = None; del sys.argv[0]; sys.path[0] = 'examples'; "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-B", "-c", start, f"examples/{name}", *words]
    done = subprocess.run(command, cwd=unpacked, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr * fails


def write_model(path, shape=(1, 3, 8, "width")):
    """Two convolutions, with a name that would be markup in a page."""
    from onnx import TensorProto, helper, numpy_helper, save

    random = np.random.default_rng(0)
    weights = {"w1": random.normal(size=(6, 3, 3, 3)) / 5, "w2": random.normal(size=(3, 6, 1, 1))}
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["inner"], "<b>first</b>", pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["inner"], ["positive"], "relu"),
        helper.make_node("Conv", ["positive", "w2"], ["y"], "second"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    constants = [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "tiny", [x], [y], constants)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def write_images(folder, count=8):
    from PIL import Image

    folder.mkdir()
    random = np.random.default_rng(1)
    for number in range(count):
        pixels = random.integers(0, 256, (8, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{'aBéZ'[number % 4]}<i>{number}.png")


def write_tiny_repo(folder):
    new_repo(folder, TINY_PIPELINE, {"wörter.txt": "ja\nnein\n"})
    write_model(folder / "model.onnx")
    write_images(folder / "images")
    return folder


def members_of(bundle):
    with tarfile.open(bundle) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def repack(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def with_checksums(members):
    """The members, with a SHA256SUMS that agrees with them."""
    listed = {name: content for name, content in members.items() if name != "SHA256SUMS"}
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in listed.items())
    return listed | {"SHA256SUMS": sums.encode()}

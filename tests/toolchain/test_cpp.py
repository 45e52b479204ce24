"""model.cpp is judged by g++ and by the real library, through the stand-in headers."""

import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from htpforge.qnn.lowering import lower
from htpforge.qnn.sdk.library import find_libraries
from support import require
from support.toolchain import compile_files, conv_graph, mixed_graph, quantized_example

STANDIN = Path(__file__).with_name("standin")
GXX = ["g++", "-std=c++11", "-w", f"-I{STANDIN}"]
ODD_NAMES = ('a", exit(1)) //\\', "b/é:0", "b_é:0", "line\nbreak */ ??/", "0")


@pytest.fixture(scope="module")
def generator_object(tmp_path_factory):
    require(shutil.which("g++"), "g++ is not installed")
    path = tmp_path_factory.mktemp("standin") / "generate.o"
    subprocess.run([*GXX, "-c", STANDIN / "generate.cpp", "-o", path], check=True)
    return path


def binary_through_cpp(folder, generator_object):
    """As qnn-model-lib-generator does: each weight file becomes an object, linked with model.cpp."""
    with tarfile.open(folder / "model.bin") as archive:
        weights = [f"obj/binary/{name}" for name in archive.getnames()]
        archive.extractall(folder / "obj/binary", filter="data")
    objects = [generator_object]
    if weights:
        subprocess.run(
            ["ld", "-r", "-z", "noexecstack", "-b", "binary", *weights, "-o", "weights.o"],
            cwd=folder,
            check=True,
        )
        objects.append("weights.o")
    subprocess.run([*GXX, "model.cpp", *objects, "-ldl", "-o", "generate"], cwd=folder, check=True)
    subprocess.run(["./generate", find_libraries() / "libQnnHtp.so", "context.bin"], cwd=folder, check=True)
    return (folder / "context.bin").read_bytes()


def oddly_named():
    """Two constants whose names clean to one identifier, and inputs that try to end a string literal."""
    graph, _, _ = mixed_graph(ODD_NAMES)
    graph.name = 'net "1"'
    for name, channels in (("w/é", (3, 4)), ("w:é", (3, 5))):
        other, _ = conv_graph(channels=channels)
        renamed = {"x": f"{name}.x", "w": name, "y": f"{name}.y"}
        [node] = other.nodes
        for tensor in [*other.tensors.values(), node.params["stride"], node.params["pad_amount"]]:
            tensor.name, tensor.source = renamed.get(tensor.name, name + tensor.name), None
        node.name, node.origin = f"{name} conv", f"Conv '{name}\n\\"
        node.inputs, node.outputs = [renamed["x"], name], [renamed["y"]]
        graph.tensors |= {tensor.name: tensor for tensor in other.tensors.values()}
        graph.nodes.append(node)
    return graph


def test_odd_names_compile_and_give_the_same_binary_as_htp_compile(tmp_path, generator_object):
    compile_files(tmp_path, oddly_named())
    assert (
        binary_through_cpp(tmp_path / "codegen", generator_object) == (tmp_path / "context.bin").read_bytes()
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["w8a16", "fp16"])
def test_a_real_model_gives_the_same_binary_as_htp_compile(tmp_path, generator_object, precision):
    compile_files(tmp_path, lower(quantized_example(precision), name="example"))
    assert (
        binary_through_cpp(tmp_path / "codegen", generator_object) == (tmp_path / "context.bin").read_bytes()
    )


@pytest.mark.slow
def test_the_stand_in_headers_also_compile_the_converters_own_output(test_data):
    require(shutil.which("g++"), "g++ is not installed")
    sample = test_data / "reference/converter/text_encoder/model.cpp"
    assert subprocess.run([*GXX, "-fsyntax-only", sample], check=False).returncode == 0

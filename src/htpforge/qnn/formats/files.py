"""A QNN graph as the three files that Qualcomm's converter writes: model.cpp, model.bin, model_net.json."""

from collections.abc import Iterable
from pathlib import Path

from htpforge.model.arrays import write_file
from htpforge.qnn.checks import check_graph
from htpforge.qnn.formats.cpp import model_cpp
from htpforge.qnn.formats.net import net_json, read_net
from htpforge.qnn.formats.weights import read_weights, write_weights
from htpforge.qnn.graph import Graph

HOST = "host.onnx"
"""Beside the further graphs: what the CPU runs, with a node that stands for each graph."""
_FILES = "model.cpp", "model.bin", "model_net.json"


def write_further(graphs: Iterable[Graph], folder: Path) -> None:
    """A model's graphs after the first, in folders numbered from 1."""
    folder.mkdir()
    (folder / "VERSION").write_text("1\n", encoding="ascii")
    for number, graph in enumerate(graphs, 1):
        (folder / str(number)).mkdir()
        write_graph(graph, *(folder / str(number) / name for name in _FILES))


def read_further(folder: Path) -> list[Graph]:
    own = sorted(
        (each for each in folder.iterdir() if each.name.isdecimal()), key=lambda each: int(each.name)
    )
    return [read_graph(each / _FILES[2], each / _FILES[1]) for each in own]


def write_graph(graph: Graph, cpp: Path, weights: Path, net: Path) -> None:
    check_graph(graph)
    write_file(cpp, model_cpp(graph).encode("ascii"))
    write_weights(graph, weights)
    write_file(net, net_json(graph))


def read_graph(net: Path, weights: Path | None = None) -> Graph:
    """Without `weights`, the constants have no data."""
    graph, files = read_net(net)
    if weights is not None:
        read_weights(graph, weights, files)
    return graph

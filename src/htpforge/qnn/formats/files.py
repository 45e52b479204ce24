"""A QNN graph as the three files that Qualcomm's converter writes: model.cpp, model.bin, model_net.json."""

from pathlib import Path

from htpforge.qnn.checks import check_graph
from htpforge.qnn.formats.cpp import model_cpp
from htpforge.qnn.formats.net import net_json, read_net
from htpforge.qnn.formats.weights import read_weights, write_weights
from htpforge.qnn.graph import Graph


def write_graph(graph: Graph, cpp: Path, weights: Path, net: Path) -> None:
    check_graph(graph)
    cpp.write_bytes(model_cpp(graph).encode("ascii"))
    write_weights(graph, weights)
    net.write_bytes(net_json(graph).encode("ascii"))


def read_graph(net: Path, weights: Path | None = None) -> Graph:
    """Without `weights`, the constants have no data."""
    graph, files = read_net(net)
    if weights is not None:
        read_weights(graph, weights, files)
    return graph

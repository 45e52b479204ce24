"""`htpforge wrap`: write the ONNX model with which ONNX Runtime runs a context binary."""

import argparse
from pathlib import Path

from htpforge import UserError
from htpforge.qnn.compile.context import Info, attach_sources, find_graph, info_for, sources_of
from htpforge.qnn.compile.wrapper import wrap
from htpforge.qnn.formats.files import read_graph
from htpforge.qnn.formats.weights import identifiers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("binary", type=Path, help="a context binary, from htpforge or from the SDK")
    parser.add_argument("-o", "--output", type=Path, help="default: NAME_ctx.onnx beside the binary")
    parser.add_argument("--graph", help="only this graph; by default each gets its own wrapper")
    parser.add_argument(
        "--net", type=Path, help="the graph's model_net.json, to take the source's layouts from"
    )
    parser.add_argument("--sdk", metavar="FOLDER", help="read the binary with this SDK's libraries")


def run(args: argparse.Namespace) -> None:
    binary: Path = args.binary
    info = info_for(binary, args.sdk)
    graphs = [find_graph(info, args.graph)] if args.graph or args.net else info["graphs"]
    if args.net:
        _take_layouts(graphs[0], args.net)
    output: Path = args.output or binary.with_name(f"{binary.stem}_ctx.onnx")
    if output.resolve() in [given.resolve() for given in (binary, args.net) if given]:
        raise UserError(f"The wrapper would overwrite {output}.", "Give -o another name.")
    output.parent.mkdir(parents=True, exist_ok=True)
    tags = identifiers(graph["name"] for graph in graphs)
    reference = _reference(binary, output)
    for graph in graphs:
        path = output.with_stem(f"{output.stem}.{tags[graph['name']]}") if len(graphs) > 1 else output
        model = wrap(info, graph, reference or binary.read_bytes())
        path.write_bytes(model.SerializeToString())
        print(path if reference else f"{path} (embeds the binary, which is not in or below its folder)")


def _reference(binary: Path, wrapper: Path) -> str | None:
    """ONNX Runtime follows a relative path from the wrapper, but never upwards."""
    folder, place = wrapper.parent.resolve(), binary.parent.resolve() / binary.name
    return place.relative_to(folder).as_posix() if place.is_relative_to(folder) else None


def _take_layouts(entry: Info, net: Path) -> None:
    graph = read_graph(net)
    for port in [*entry["inputs"], *entry["outputs"]]:
        tensor = graph.tensors.get(port["name"])
        if tensor is None or list(tensor.shape) != port["shape"]:
            raise UserError(
                f"{net} has no tensor {port['name']!r} of shape {port['shape']}, as the binary has.",
                "Give the model_net.json that this graph was compiled from.",
            )
    attach_sources(entry, sources_of(graph))

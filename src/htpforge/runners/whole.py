"""Run a wrapper that has nodes for the CPU: those in ONNX Runtime, and its graphs on another Runner."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.model.io import load
from htpforge.model.regions import leading_to, reads
from htpforge.qnn.compile.context import Info
from htpforge.runners.base import Arrays, Runner
from htpforge.runtime import Session, cpu_session

_AT_ONCE = 16


class Whole:
    """`open_graphs` gives the Runner for a context.json.

    A graph that is a whole model goes straight to that.
    """

    def __init__(self, folder: Path, info: Info, open_graphs: Callable[[Info], Runner]) -> None:
        self._folder, self._wholes = folder, {whole["name"]: whole for whole in info["placement"]}
        regions = {name for whole in info["placement"] for name in whole["graphs"]}
        graphs = [as_stored(graph) if graph["name"] in regions else graph for graph in info["graphs"]]
        self._inner = open_graphs(info | {"graphs": graphs})
        self.name = self._inner.name

    def run(self, graph: str, feeds: Iterable[Arrays]) -> Iterator[Feed]:
        if graph not in self._wholes:
            yield from self._inner.run(graph, feeds)
            return
        path, feeds = self._folder / self._wholes[graph]["wrapper"], iter(feeds)
        model = load(path)
        outputs = [output.name for output in model.graph.output]
        calls = [node for node in model.graph.node if node.op_type == "EPContext"]
        sessions: dict[int, tuple[Session, list[str], list[str]]] = {}
        while batch := [dict(feed) for feed in islice(feeds, _AT_ONCE)]:
            for index, call in enumerate([*calls, None]):
                if index not in sessions:
                    sessions[index] = _stretch(model, call.input if call else outputs, batch[0])
                for known in batch:
                    known |= _run(path, *sessions[index], known)
                for known, found in zip(
                    batch, self._inner.run(call.name, batch) if call else (), strict=False
                ):
                    known |= found
            yield from ({name: known[name] for name in outputs} for known in batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)


def as_stored(graph: Info) -> Info:
    """A graph's entry for a Runner that is to take and give the binary's own tensors."""

    def bare(port: Info) -> Info:
        source = {key: port[key] for key in ("name", "dtype", "shape")}
        return port | {"encoding": None, "source": source | {"permutation": list(range(len(port["shape"])))}}

    return graph | {side: list(map(bare, graph[side])) for side in ("inputs", "outputs")}


def _stretch(model: onnx.ModelProto, wanted: Iterable[str], known: Mapping[str, Any]) -> Any:
    """A session from the known tensors to the wanted ones, its inputs and its outputs.

    It also gives all that later nodes read, so that no node runs twice: it might draw other numbers.
    """
    nodes = leading_to(model.graph.node, wanted, known)
    made = [name for node in nodes for name in node.output if name]
    read, own = dict.fromkeys(name for node in nodes for name in reads(node)), set(made)
    later = {
        *wanted,
        *(x for node in model.graph.node if not own.intersection(node.output) for x in reads(node)),
    }
    later.update(output.name for output in model.graph.output)
    inputs, outputs = [name for name in read if name in known], [name for name in made if name in later]
    constants = [tensor for tensor in model.graph.initializer if tensor.name in read or tensor.name in wanted]
    outputs += [tensor.name for tensor in constants if tensor.name in wanted]
    declared = [_declared(name, known[name]) for name in inputs]
    graph = helper.make_graph(
        nodes, "cpu", declared, [onnx.ValueInfoProto(name=x) for x in outputs], constants
    )
    part = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return cpu_session(part) if outputs else None, inputs, outputs


def _declared(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    make = (
        helper.make_tensor_sequence_value_info if isinstance(value, list) else helper.make_tensor_value_info
    )
    example = np.asarray(next(iter(value), np.float32(0)) if isinstance(value, list) else value)
    return make(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)


def _run(path: Path, session: Session, inputs: list[str], outputs: list[str], known: Feed) -> Feed:
    try:
        found = session.run(outputs, {name: known[name] for name in inputs}) if outputs else []
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise UserError(
            f"{path.name}: a node on the CPU fails on what the binary gave it: {error}",
            "Try a higher precision.",
        ) from None
    return dict(zip(outputs, found, strict=True))

"""ONNX Runtime on the CPU, set up so that results do not depend on the number of cores."""

import copy
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from htpforge.model.arrays import Feed
from htpforge.model.ops import RANDOM
from htpforge.model.regions import graphs_in
from htpforge.model.weights import is_mapped, to_array

_CONTROL = ("If", "Loop", "Scan")


@dataclass(frozen=True)
class Session:
    _session: onnxruntime.InferenceSession
    _weights: Feed

    def run(self, outputs: Sequence[str] | None, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(outputs, {**feed, **self._weights})


def cpu_session(model: onnx.ModelProto, *, as_written: bool = True) -> Session:
    """It runs on one thread. Mapped weights go in as inputs, with no copy."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # malloc reuses what an earlier session freed; an arena cannot.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # Packed weights are added up in another order than those that are fed, as a large model's are.
    options.add_session_config_entry("session.disable_prepacking", "1")
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    weights = {tensor.name: to_array(tensor) for tensor in model.graph.initializer if is_mapped(tensor)}
    data = _seeded(_with_mapped_inputs(model) if weights else model).SerializeToString()
    return Session(onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"]), weights)


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """By its name, so that a node draws the same numbers in every build, and in every form of its model."""

    def unseeded(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        bodies = [
            graph,
            *(body for node in graph.node if node.op_type in _CONTROL for body in graphs_in(node)),
        ]
        drawing = (node for body in bodies for node in body.node if node.op_type in RANDOM)
        return [node for node in drawing if all(found.name != "seed" for found in node.attribute)]

    model = copy.deepcopy(model) if unseeded(model.graph) else model
    for node in unseeded(model.graph):
        node.attribute.append(onnx.helper.make_attribute("seed", float(zlib.crc32(node.name.encode()) >> 8)))
    return model


def _with_mapped_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    result, listed = copy.deepcopy(model), {info.name for info in model.graph.input}
    result.graph.ClearField("initializer")
    for tensor in model.graph.initializer:
        if not is_mapped(tensor):
            result.graph.initializer.append(tensor)
        elif tensor.name not in listed:
            result.graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    return result

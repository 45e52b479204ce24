"""Small ONNX models written as nested calls, and their error on the HTP emulator against ONNX Runtime."""

import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from htpforge.qnn.lowering import lower
from htpforge.quant.calibrate import calibrate
from htpforge.runners.emulator import emulate
from htpforge.runtime import cpu_session
from htpforge.samples.store import write_samples
from support.models import sqnr_db

PRECISIONS = ("w8a8", "w8a16", "fp16")


@dataclass(eq=False)
class In:
    """A graph input, fed with random values in a range. `steps` spaces them out, to avoid ties."""

    shape: tuple
    low: float
    high: float
    dtype: str = "float32"
    steps: bool = False

    def draw(self, random):
        if self.steps:
            count = int(np.prod(self.shape))
            return random.permutation(np.linspace(self.low, self.high, count)).reshape(self.shape).astype("f")
        if self.dtype == "float32":
            return np.asarray(random.uniform(self.low, self.high, self.shape), np.float32)
        return np.asarray(random.integers(self.low, self.high + 1, self.shape), self.dtype)


@dataclass(eq=False)
class Op:
    """A node. As an input of another it stands for its first output."""

    type: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    outputs: int = 1


def op(type, *inputs, outputs=1, **attributes):
    """Inputs are In, Op, arrays, lists of integers, floats, or None for one that is left out."""
    return Op(type, inputs, attributes, outputs)


def real(*shape, low=-2.0, high=2.0):
    return In(shape, low, high)


def positive(*shape):
    return In(shape, 0.5, 3.0)


def distinct(*shape):
    return In(shape, -2.0, 2.0, steps=True)


def ints(*shape, low=0, high=9, dtype="int64"):
    return In(shape, low, high, dtype)


def flags(*shape):
    return In(shape, 0, 1, "bool")


def weights(*shape, low=-1.0, high=1.0):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def rounded(x, scale, zero_point, **attributes):
    return op(
        "DequantizeLinear",
        op("QuantizeLinear", x, scale, zero_point, **attributes),
        scale,
        zero_point,
        **attributes,
    )


def build(cases, samples=2):
    """One static model with all the cases side by side, and feeds for it. Outputs are `<case>:<number>`."""
    nodes, constants, inputs, outputs, names = [], [], {}, [], {}

    def add(item, case, wanted=None):
        if item is None:
            return ""
        if (case, id(item)) in names and isinstance(item, In | Op):
            return names[case, id(item)]
        if isinstance(item, Op):
            reads = [add(part, case) for part in item.inputs]
            name = f"{case}/{len(nodes)}"
            writes = wanted or [f"{name}:{index}" for index in range(item.outputs)]
            nodes.append(helper.make_node(item.type, reads, writes, name, **item.attributes))
            name = writes[0]
        elif isinstance(item, In):
            name = f"{case}/in{sum(key.startswith(f'{case}/') for key in inputs)}"
            inputs[name] = item
        else:
            name = f"{case}/const{len(constants)}"
            array = np.asarray(item, np.float32 if isinstance(item, float) else None)
            constants.append(numpy_helper.from_array(array, name))
        names[case, id(item)] = name
        return name

    for case, root in cases.items():
        wanted = [f"{case}:{index}" for index in range(root.outputs)]
        add(root, case, wanted)
        outputs += map(helper.make_empty_tensor_value_info, wanted)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
        for name, x in inputs.items()
    ]
    graph = helper.make_graph(nodes, "cases", declared, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    feeds = [
        {
            name: x.draw(np.random.default_rng([zlib.crc32(name.encode()), number]))
            for name, x in inputs.items()
        }
        for number in range(samples)
    ]
    return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True), feeds


def quantized(model, feeds, precision):
    with tempfile.TemporaryDirectory() as folder:
        named = [(str(number), feed) for number, feed in enumerate(feeds)]
        samples = write_samples(Path(folder), list(feeds[0]), named, [])
        return calibrate(model, samples.calibration, precision=precision, recipe="fast")


def run_float(model, feeds):
    session = cpu_session(model)
    names = [output.name for output in model.graph.output]
    return [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]


def db_by_output(expected, found):
    result = {}
    for name in expected[0]:
        want, got = (np.stack([run[name] for run in runs]) for runs in (expected, found))
        assert want.dtype == got.dtype, name
        result[name] = sqnr_db(want, got)
    return result


def on_emulator(cases, precision, io_layout="channel_last"):
    """The graph of the cases, and each output's SQNR against the float model."""
    model, feeds = build(cases)
    graph = lower(quantized(model, feeds, precision), name="cases", io_layout=io_layout)
    return graph, db_by_output(run_float(model, feeds), emulate(graph, feeds))


def lowered(root, precision="fp16", io_layout="channel_last"):
    model, feeds = build({"y": root})
    return lower(quantized(model, feeds, precision), name="case", io_layout=io_layout)


def op_types(graph):
    return [node.type for node in graph.nodes]

"""Tiny Paddle models in both formats, written without Paddle."""

import json

import numpy as np

from htpforge.paddle.convert import convert
from htpforge.paddle.messages import ProgramMessage
from htpforge.runtime import cpu_session
from support.paddle import weights_file

_FIELDS = {bool: (6, "bool", 7), int: (0, "int", 3), float: (1, "float", 4), str: (2, "string", 5)}


def _tagged(value):
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [_tagged(item) for item in value]}
    return {
        "#": {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", str: "0.a_str"}[type(value)],
        "D": value,
    }


class Pir:
    """Values are their ids. Only inputs and parameters get true types, since no others are read."""

    def __init__(self):
        self.ops, self.weights = [], {}

    def _result(self, shape=()):
        kind = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, list(shape), "NCHW", [], 0]}
        return {"%": len(self.ops) + 1, "TT": kind}

    def op(self, kind, *operands, declared=(), **attributes):
        tagged = [{"N": name, "AT": _tagged(value)} for name, value in attributes.items()]
        inputs = [{"%": operand} for operand in operands]
        self.ops.append({"#": f"1.{kind}", "A": tagged, "I": inputs, "O": [self._result(declared)]})
        return len(self.ops)

    def input(self, name, shape):
        return self.op("data", declared=shape, name=name)

    def ints(self, values):
        return self.op("full_int_array", value=list(values), dtype="int64")

    def weight(self, name, array):
        self.weights[name] = np.asarray(array, np.float32)
        self.ops.append({"#": "p", "A": [0, 1, 1, name], "O": self._result(np.shape(array))})
        return len(self.ops)

    def save(self, folder, *outputs, prefix="inference"):
        for column, output in enumerate(outputs):
            self.op("fetch", output, name=f"fetch_name_{column}", col=column)
        program = {"regions": [{"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": self.ops}]}]}
        text = json.dumps({"base_code": {"magic": "pir", "version": 4}, "program": program})
        return _write(folder, f"{prefix}.json", text.encode(), self.weights)


class Legacy:
    """Values are their names. A capitalised keyword is an input slot, and any other an attribute."""

    def __init__(self):
        self.message, self.weights, self.feeds = ProgramMessage(), {}, 0
        self.block = self.message.blocks.add()

    def declare(self, name, shape, persistable=False):
        variable = self.block.variables.add(name=name.encode(), persistable=persistable)
        variable.type.kind = 7
        variable.type.dense.tensor.dtype = 5
        variable.type.dense.tensor.dims.extend(shape)

    def op(self, kind, result, slot="Out", **arguments):
        op = self.block.ops.add(type=kind.encode())
        op.outputs.add(name=slot.encode(), variables=[result.encode()])
        for name, value in arguments.items():
            if name[0].isupper():
                names = value if isinstance(value, list) else [value]
                op.inputs.add(name=name.encode(), variables=[n.encode() for n in names])
            elif isinstance(value, list):
                _, field, code = _FIELDS[type(value[0]) if value else int]
                op.attributes.add(name=name.encode(), kind=code, **{f"{field}s": value})
            else:
                code, field, _ = _FIELDS[type(value)]
                content = value.encode() if field == "string" else value
                op.attributes.add(name=name.encode(), kind=code, **{field: content})
        return result

    def input(self, name, shape):
        self.declare(name, shape)
        self.feeds += 1
        return self.op("feed", name, X="feed", col=self.feeds - 1)

    def weight(self, name, array):
        self.weights[name] = np.asarray(array, np.float32)
        self.declare(name, np.shape(array), persistable=True)
        return name

    def save(self, folder, *outputs, prefix="inference"):
        for column, output in enumerate(outputs):
            self.op("fetch", "fetch", X=output, col=column)
        return _write(folder, f"{prefix}.pdmodel", self.message.SerializeToString(), self.weights)


def _write(folder, name, graph, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(graph)
    (folder / name).with_suffix(".pdiparams").write_bytes(weights_file(weights))
    return folder / name


_FILTER = np.linspace(-1, 1, 54).reshape(2, 3, 3, 3)
_DENSE = np.linspace(-1, 1, 8).reshape(2, 4)
_WINDOW = {"strides": [2, 2], "paddings": [1, 1]}


def pir_classifier(folder, prefix="inference"):
    """Gives the graph's file. `legacy_classifier` computes the same."""
    m = Pir()
    x = m.input("x", [-1, 3, -1, -1])
    x = m.op("conv2d", x, m.weight("conv2d_2.w_0", _FILTER), **_WINDOW, struct_name="/Net/Stem/Conv2D/")
    x = m.op("nearest_interp", m.op("hardswish", x), 0, 0, 0, scale=[2.0, 2.0], align_corners=False)
    x = m.op("pool2d", m.op("tile", x, m.ints([1, 2])), m.ints([3, 3]), pooling_type="max", **_WINDOW)
    x = m.op("pool2d", x, m.ints([1, 1]), pooling_type="avg", adaptive=True)
    x = m.op("matmul", m.op("reshape", x, m.ints([0, 2])), m.weight("conv2d_10.w_0", _DENSE))
    return m.save(folder, m.op("softmax", x, axis=-1), prefix=prefix)


def legacy_classifier(folder, prefix="inference"):
    m = Legacy()
    x = m.input("x", [-1, 3, -1, -1])
    x = m.op("conv2d", "conv", "Output", Input=x, Filter=m.weight("conv2d_2.w_0", _FILTER), **_WINDOW)
    x = m.op("nearest_interp_v2", "up", X=m.op("hard_swish", x, X=x), scale=[2.0, 2.0], align_corners=False)
    x = m.op("tile", "tiled", X=x, repeat_times=[1, 2])
    x = m.op("pool2d", "max", X=x, ksize=[3, 3], pooling_type="max", **_WINDOW)
    x = m.op("pool2d", "mean", X=x, ksize=[1, 1], pooling_type="avg", adaptive=True)
    x = m.op("reshape2", "flat", X=x, shape=[0, 2])
    x = m.op("matmul_v2", "logits", X=x, Y=m.weight("conv2d_10.w_0", _DENSE))
    return m.save(folder, m.op("softmax", "scores", X=x, axis=-1), prefix=prefix)


def run(path, feed, **options):
    return cpu_session(convert(path, **options)).run(None, feed)

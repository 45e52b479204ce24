"""Exports every op case with Paddle and records Paddle's outputs. Started as a process of its own.

Usage: python -m support.paddle_export FOLDER [KIND/CASE...]
"""

import sys
import traceback
from pathlib import Path

import numpy as np
import paddle
from paddle.base.framework import OpProtoHolder, Variable

from support.paddle_all_cases import ALL_CASES
from support.paddle_inputs import declared_shape, feed_for
from support.paddle_oracle import predict


class Api:
    """Paddle's public API, with `F` for its functional layers and `weight` for a random parameter."""

    F = paddle.nn.functional

    def __getattr__(self, name):
        return getattr(paddle, name)

    def weight(self, *shape, low=-1.0, high=1.0):
        initializer = paddle.nn.initializer.Uniform(low, high)
        return paddle.create_parameter(list(shape), "float32", default_initializer=initializer)


class LegacyOps(Api):
    """`op("relu", X=x)` appends a legacy op and gives its first result. Other keywords are attributes."""

    def __call__(self, kind, /, result=0, count=1, out="float32", **arguments):
        block = paddle.static.default_main_program().current_block()
        inputs = {name: v for name, v in arguments.items() if isinstance(_first(v), Variable)}
        outputs = {
            slot.name: [block.create_var(dtype=out) for _ in range(count if slot.duplicable else 1)]
            for slot in OpProtoHolder.instance().get_op_proto(kind).outputs
        }
        if kind == "batch_norm":
            outputs |= {"MeanOut": inputs["Mean"], "VarianceOut": inputs["Variance"]}
        attributes = {name: value for name, value in arguments.items() if name not in inputs}
        block.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attributes)
        results = list(outputs.values())[result]
        return results if count > 1 else results[0]


def _first(value):
    return value[0] if isinstance(value, list) and value else value


def _flat(results):
    return [r for item in results for r in _flat(item)] if isinstance(results, list | tuple) else [results]


def export(case, api, folder):
    feed = feed_for(case)
    main, startup = paddle.static.Program(), paddle.static.Program()
    paddle.seed(0)
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        inputs = [paddle.static.data(name, declared_shape(name), a.dtype.name) for name, a in feed.items()]
        outputs = _flat(case(api, *inputs))
        if not isinstance(api, LegacyOps):  # Paddle cannot load a PIR model without parameters.
            outputs.append(api.weight(1) + 1)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(str(folder / "model"), inputs, outputs, executor, program=main)
    return feed


def export_layer(case, folder):
    feed = feed_for(case)
    with paddle.base.dygraph.guard():
        paddle.seed(0)
        layer = case(Api(), *feed)
        layer.eval()
        specs = [
            paddle.static.InputSpec(declared_shape(name), a.dtype.name, name) for name, a in feed.items()
        ]
        paddle.jit.save(layer, str(folder / "model"), input_spec=specs)
    return feed


def translate(folder):
    """Have Paddle turn a legacy model into PIR, as it does when it loads one."""
    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.pir_utils.OldIrGuard():
        legacy = paddle.static.load_inference_model(str(folder / "model"), executor)[0]
    program = paddle.pir.translate_to_pir(legacy.desc)
    ops = program.global_block().ops
    inputs = [op.result(0) for op in ops if op.name() == "pd_op.feed"]
    outputs = [op.operand_source(0) for op in ops if op.name() == "pd_op.fetch"]
    (folder / "model.pdmodel").unlink()
    paddle.static.save_inference_model(str(folder / "model"), inputs, outputs, executor, program=program)


def record(kind, case, folder):
    if kind == "layers":
        feed = export_layer(case, folder)
    elif kind in ("pir", "refused"):
        feed = export(case, Api(), folder)
    else:
        with paddle.pir_utils.OldIrGuard():
            feed = export(case, LegacyOps(), folder)
    graph = folder / ("model.pdmodel" if kind in ("legacy", "translated") else "model.json")
    (folder / "model.pdiparams").touch()
    np.savez(folder / "expected.npz", *predict(graph, folder / "model.pdiparams", feed))
    if kind == "translated":
        translate(folder)


def main(root, *only):
    paddle.enable_static()
    for name in only or ALL_CASES:
        folder = Path(root, name)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            record(name.partition("/")[0], ALL_CASES[name], folder)
        except Exception:  # One broken case should fail one test.
            (folder / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])

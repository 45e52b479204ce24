"""Exports every op case with Paddle and records Paddle's outputs. Started as a process of its own.

Usage: python -m support.paddle_export {pir|legacy} FOLDER [CASE...]
"""

import contextlib
import sys
import traceback
from pathlib import Path

import numpy as np
import paddle
from paddle.base.framework import OpProtoHolder, Variable

from support import paddle_cases, paddle_legacy_cases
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
        block = paddle.static.default_main_program().global_block()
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


def main(kind, root, *only):
    paddle.enable_static()
    legacy = kind == "legacy"
    cases = paddle_legacy_cases.CASES if legacy else paddle_cases.CASES | paddle_cases.LAYERS
    for name in only or cases:
        folder = Path(root, name)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with paddle.pir_utils.OldIrGuard() if legacy else contextlib.nullcontext():
                if not legacy and name in paddle_cases.LAYERS:
                    feed = export_layer(cases[name], folder)
                else:
                    feed = export(cases[name], LegacyOps() if legacy else Api(), folder)
            graph, weights = (
                folder / ("model.pdmodel" if legacy else "model.json"),
                folder / "model.pdiparams",
            )
            weights.touch()
            np.savez(folder / "expected.npz", *predict(graph, weights, feed))
        except Exception:  # One broken case should fail one test.
            (folder / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Neighbouring ONNX nodes that are one QNN op."""

from htpforge.qnn.lowering.model import DEQUANTIZE, QUANTIZE, Model, Step


def fuse_biases(model: Model) -> None:
    """MatMul by a constant, then Add of a row, is a Gemm of any rank. The sum is then rounded only once."""
    dropped: set[Step] = set()
    for step in model.steps:
        if step.op != "MatMul" or len(weight := _constant_shape(model, step.inputs[1]) or ()) != 2:
            continue
        product = model.past_rounding(step.outputs[0])
        add = model.sole_reader(product)
        if add is None or add.op != "Add":
            continue
        bias = add.inputs[add.inputs[0] == product]
        is_row = _constant_shape(model, bias) in [(1,) * ones + weight[1:] for ones in range(4)]
        same_shape = model.types.get(add.outputs[0]) == model.types.get(step.outputs[0])
        rounded_alike = product == step.outputs[0] or any(
            r.op == QUANTIZE for r in model.readers[add.outputs[0]]
        )
        if is_row and same_shape and rounded_alike:
            while product != step.outputs[0]:
                dropped.add(model.producers[product])
                product = model.producers[product].inputs[0]
            dropped.add(step)
            add.name, add.op, add.inputs = step.name, "Gemm", [*step.inputs, bias]
    model.steps = [step for step in model.steps if step not in dropped]
    model.index()


def _constant_shape(model: Model, name: str) -> tuple[int, ...] | None:
    while name in model.producers and model.producers[name].op in (QUANTIZE, DEQUANTIZE):
        name = model.producers[name].inputs[0]
    return model.constants[name].shape if name in model.constants else None

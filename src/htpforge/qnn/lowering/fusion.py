"""Neighbouring ONNX nodes that are one QNN op."""

from htpforge.model.ops import QDQ, QUANTIZE
from htpforge.model.static import Node, StaticModel
from htpforge.qnn.lowering.wanted import past_rounding


def fuse_biases(model: StaticModel) -> StaticModel:
    """MatMul by a constant, then Add of a row, is a Gemm of any rank. The sum is then rounded only once."""
    dropped: set[Node] = set()
    fused: dict[Node, Node] = {}
    for step in model.nodes:
        if step.op != "MatMul" or len(weight := _constant_shape(model, step.inputs[1]) or ()) != 2:
            continue
        product = past_rounding(model, step.outputs[0])
        add = model.only_reader(product)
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
                dropped.add(model.producer[product])
                product = model.producer[product].inputs[0]
            dropped.add(step)
            fused[add] = Node(step.name, "Gemm", [*step.inputs, bias], add.outputs)
    return model.copy(fused.get(step, step) for step in model.nodes if step not in dropped)


def _constant_shape(model: StaticModel, name: str) -> tuple[int, ...] | None:
    while name in model.producer and model.producer[name].op in QDQ:
        name = model.producer[name].inputs[0]
    return model.constants[name].shape if name in model.constants else None

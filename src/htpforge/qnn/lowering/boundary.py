"""The graph's inputs and outputs: which of them go channel-last, and how they are declared."""

from htpforge.graph.views import MAX_TENSOR_RANK, Shape, inverse
from htpforge.qnn.graph import Role, Source, Tensor
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import INT32, UINT8, Unsupported
from htpforge.qnn.lowering.layouts import in_order, stored_shape
from htpforge.qnn.lowering.model import DEQUANTIZE, QUANTIZE, Model
from htpforge.qnn.lowering.ops.elementwise import recast
from htpforge.qnn.lowering.ops.quantize import to_steps
from htpforge.qnn.lowering.values import Activation, Value, format_of

SPATIAL = {
    *("Conv", "ConvTranspose", "Resize", "GridSample", "DepthToSpace", "SpaceToDepth", "LRN"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization"),
}
"""Ops whose first input and output have their channels on axis 1."""

REARRANGING = {"Transpose", "Reshape", "MatMul", "Einsum", "LSTM", "GRU", "GatherND", "ScatterND"}
"""Ops after which an axis no longer means what it did."""


def channel_first(model: Model) -> set[str]:
    """The inputs and outputs that have their channels on axis 1.

    A tensor has if its axes are those of a convolution's or pool's. One of rank 4 or 5 is also taken to have,
    as Qualcomm's converter does, unless all that is known of it is that it is rearranged: that leaves alone
    an input that is NHWC already, or an attention cache.
    """
    family: dict[str, str] = {}

    def root(name: str) -> str:
        while family.setdefault(name, name) != name:
            family[name] = family[family[name]]
            name = family[name]
        return name

    spatial, rearranged = [], []
    for step in model.steps:
        result = step.outputs[0]
        if step.op in SPATIAL:
            spatial += [step.inputs[0], result]
            rearranged += step.inputs[1:] if step.op == "GridSample" else []
        elif step.op in REARRANGING:
            rearranged += step.inputs + step.outputs
        elif step.op in (QUANTIZE, DEQUANTIZE):
            family[root(result)] = root(step.inputs[0])
        else:
            for name in (*step.inputs, *step.outputs):
                if name not in model.constants and _rank(model, name) == _rank(model, result) > 0:
                    family[root(name)] = root(result)
    certain, doubtful = set(map(root, spatial)), set(map(root, rearranged))
    return {
        name
        for name in (*model.inputs, *model.outputs)
        if (_rank(model, name) in (3, 4, 5) and root(name) in certain)
        or (_rank(model, name) in (4, 5) and root(name) not in doubtful)
    }


def declare_input(g: Builder, name: str, move_channels: bool) -> Activation:
    shape = g.model.shape(name)
    order = _order(shape, move_channels)
    format = UINT8 if g.model.dtype(name) == "uint8" else g.model.wanted(name)
    tensor = g.draft.tensor(name, stored_shape(shape, in_order(order)), format)
    _expose(g, tensor, name, Role.INPUT, order)
    return g.read(tensor, in_order(order), shape)


def widened(g: Builder, x: Activation) -> Activation:
    """Bytes stay bytes at the boundary, but integers are computed on as int32."""
    return recast(g, x, INT32) if x.format == UINT8 else x


def declare_output(g: Builder, name: str, value: Value, move_channels: bool) -> Tensor:
    order = _order(value.shape, move_channels)
    if isinstance(value, Activation) and value.format.is_quantized and g.model.dtype(name).kind in "iu":
        value = to_steps(g, value, g.model.dtype(name))
    tensor = g.place(value, in_order(order))
    if tensor.role is not Role.INTERMEDIATE:  # It is an input, a constant or another output as well.
        tensor = g.node("Reshape", [tensor], tensor.shape, format_of(tensor))
    _expose(g, tensor, name, Role.OUTPUT, order)
    return tensor


def _expose(g: Builder, tensor: Tensor, name: str, role: Role, order: list[int]) -> None:
    if len(order) > MAX_TENSOR_RANK:
        raise Unsupported(f"its rank is {len(order)}, and HTP takes at most {MAX_TENSOR_RANK}")
    wish = name.replace(";", "_")  # ONNX Runtime cannot bind a name that has one.
    if wish != name or (role is Role.OUTPUT and name in g.model.inputs):
        wish = g.draft.unique(wish)
    tensor.name = wish
    tensor.role = role
    tensor.source = Source(name, g.model.dtype(name).name, g.model.shape(name), inverse(order))


def _order(shape: Shape, move_channels: bool) -> list[int]:
    return [0, *range(2, len(shape)), 1] if move_channels else list(range(len(shape)))


def _rank(model: Model, name: str) -> int:
    while name not in model.types and name in model.producers:
        if model.producers[name].op not in (QUANTIZE, DEQUANTIZE):
            break
        name = model.producers[name].inputs[0]
    return len(model.types[name][0]) if name in model.types else -1

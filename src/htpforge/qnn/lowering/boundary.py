"""The graph's inputs and outputs: which of them go channel-last, and how they are declared."""

from htpforge.graph.views import MAX_TENSOR_RANK, Shape, inverse
from htpforge.model.ops import QDQ, facts
from htpforge.model.static import StaticModel
from htpforge.qnn.graph import Role, Source, Tensor
from htpforge.qnn.lowering.builder import Builder
from htpforge.qnn.lowering.formats import INT32, UINT8, Unsupported
from htpforge.qnn.lowering.layouts import in_order, stored_shape
from htpforge.qnn.lowering.ops.elementwise import recast
from htpforge.qnn.lowering.ops.quantize import to_steps
from htpforge.qnn.lowering.values import Activation, Value, format_of
from htpforge.qnn.lowering.wanted import dtype_of, shape_of, wanted_format


def channel_first(model: StaticModel) -> set[str]:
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

    spatial: list[str] = []
    rearranged: list[str] = []
    for step in model.nodes:
        result = step.outputs[0]
        if facts(step.op).channels_first:
            spatial += [step.inputs[0], result]
            rearranged += step.inputs[1:] if step.op == "GridSample" else []
        elif facts(step.op).rearranges:
            rearranged += [*step.inputs, *step.outputs]
        elif step.op in QDQ:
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
    shape = shape_of(g.model, name)
    order = _order(shape, move_channels)
    format = UINT8 if g.model.dtype(name) == "uint8" else wanted_format(g.model, name)
    tensor = g.draft.tensor(name, stored_shape(shape, in_order(order)), format)
    _expose(g, tensor, name, Role.INPUT, order)
    return g.read(tensor, in_order(order), shape)


def widened(g: Builder, x: Activation) -> Activation:
    """Bytes stay bytes at the boundary, but integers are computed on as int32."""
    return recast(g, x, INT32) if x.format == UINT8 else x


def declare_output(g: Builder, name: str, value: Value, move_channels: bool) -> Tensor:
    order = _order(value.shape, move_channels)
    if isinstance(value, Activation) and value.format.is_quantized and dtype_of(g.model, name).kind in "iu":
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
    tensor.source = Source(name, dtype_of(g.model, name).name, shape_of(g.model, name), inverse(order))


def _order(shape: Shape, move_channels: bool) -> list[int]:
    return [0, *range(2, len(shape)), 1] if move_channels else list(range(len(shape)))


def _rank(model: StaticModel, name: str) -> int:
    while name not in model.types and name in model.producer:
        if model.producer[name].op not in QDQ:
            break
        name = model.producer[name].inputs[0]
    return len(model.shape(name)) if model.is_known(name) else -1

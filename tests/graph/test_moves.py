import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.graph import counts, model, ops, simplified


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("t = Transpose<perm=[0,2,3,1]>(r) y = Transpose<perm=[0,3,1,2]>(t)", []),
        ("t = Transpose<perm=[0,2,3,1]>(r) y = Transpose<perm=[0,2,3,1]>(t)", ["Transpose"]),
        ("y = Transpose<perm=[1,0,2,3]>(r)", ["Reshape"]),
        ("f = Flatten(r) u = Unsqueeze(f, zero) y = Squeeze(u)", ["Reshape"]),
        ("t = Transpose<perm=[0,2,3,1]>(r) f = Reshape(t, rows) y = Transpose<perm=[0,2,1]>(f)", ["Reshape"]),
        (
            "t = Transpose<perm=[0,2,3,1]>(r) a = Add(t, c) s = Tanh(a) y = Transpose<perm=[0,3,1,2]>(s)",
            ["Add", "Tanh"],
        ),
    ],
)
def test_chains_of_moves_cancel(body, left):
    source = model("float[1,2,3,4] x", f"r = Relu(x) {body}", zero=[0], rows=[0, -1, 2], c=(2,))
    assert ops(simplified(source)) == ["Relu", *left]


def test_the_moves_between_two_one_dimensional_convolutions_written_in_two_dimensions_cancel():
    def layer(x, y):
        return f"""t{y} = Transpose<perm=[0,2,1]>({x}) u{y} = Unsqueeze(t{y}, two) c{y} = Conv(u{y}, w)
                   s{y} = Squeeze(c{y}, two) {y} = Transpose<perm=[0,2,1]>(s{y})"""

    source = model(
        "float[1,9,4] x", f"{layer('x', 'h')} r = Relu(h) {layer('r', 'y')}", two=[2], w=(4, 4, 1, 3)
    )
    result = ops(simplified(source))
    assert result[result.index("Conv") :][:3] == ["Conv", "Relu", "Conv"]


def test_a_residual_stream_stays_in_two_dimensions():
    def block(x, y):
        return f"""n{y} = LayerNormalization({x}, b) p{y} = MatMul(n{y}, w) q{y} = Add(p{y}, b)
                   r{y} = Gelu(q{y}) {y} = Add({x}, r{y})"""

    source = model("float[2,3,4] x", block("x", "h") + block("h", "i") + block("i", "y"), w=(4, 4), b=(4,))
    assert counts(simplified(source))["Reshape"] == 2


@pytest.mark.parametrize(("middle", "expected"), [([2], {"Split": 1}), ([3], {"Slice": 2})])
def test_slices_become_a_split_only_if_they_share_out_the_whole_tensor(middle, expected):
    body = "y = Slice(x, zero, two, axis) z = Slice(x, middle, end, axis)"
    source = model(
        "float[2,6] x", body, outputs="y, z", zero=[0], two=[2], middle=middle, end=[99], axis=[-1]
    )
    assert counts(simplified(source)) == expected


def test_slices_on_two_axes_become_one():
    body = "s = Slice(x, one, end, zero, one) y = Slice(s, end, zero, one, back)"
    source = model("float[4,6] x", body, zero=[0], one=[1], end=[99], back=[-2])
    assert ops(simplified(source)) == ["Slice"]


@pytest.mark.parametrize(
    "node",
    [
        "Identity(r)",
        "Dropout(r)",
        "Cast<to=1>(r)",
        "Mul(r, one)",
        "Concat<axis=0>(r, empty)",
        "Expand(r, ones)",
        "Tile(r, ones)",
        "Pad(r, zeros)",
        "Sum(r)",
        "Where(true, r, one)",
    ],
)
def test_a_node_that_does_nothing_goes(node):
    constants = {"one": 1.0, "ones": [1, 1], "zeros": [0] * 4, "empty": (0, 3), "true": True}
    assert ops(simplified(model("float[2,3] x", f"r = Tanh(x) y = {node}", **constants))) == ["Tanh"]


@pytest.mark.parametrize(("other", "left"), [("[4,3]", ["Add"]), ("[1,3]", ["Expand", "Add"])])
def test_an_expand_goes_if_its_reader_broadcasts_as_far(other, left):
    source = model(f"float[1,3] x, float{other} z", "e = Expand(x, full) y = Add(e, z)", full=[4, 3])
    assert ops(simplified(source)) == left


@st.composite
def shapes(draw):
    """A shape of 24 elements."""
    factors = draw(st.permutations([2, 2, 2, 3, 1]))
    cuts = [0, *sorted(draw(st.sets(st.integers(1, 4), max_size=3))), 5]
    return [math.prod(factors[start:end]) for start, end in itertools.pairwise(cuts)]


@settings(max_examples=80)
@given(st.data())
def test_any_chain_of_moves_keeps_its_result_and_gets_no_longer(data):
    start = current = data.draw(shapes())
    lines, constants = [], {}
    kinds = data.draw(st.lists(st.sampled_from("RRTTTAS"), min_size=2, max_size=7))
    for index, kind in enumerate(kinds):
        if kind == "R":
            current = constants[f"c{index}"] = data.draw(shapes())
            step = f"Reshape(t{index}, c{index})"
        elif kind == "T":
            perm = data.draw(st.permutations(range(len(current))))
            current, step = [current[axis] for axis in perm], f"Transpose<perm={perm}>(t{index})"
        elif kind == "A":
            constants[f"c{index}"], step = (current[-1],), f"Add(t{index}, c{index})"
        else:
            step = f"Softmax(t{index})"
        lines.append(f"t{index + 1} = {step}")
    outputs = ", ".join(f"t{index}" for index in {len(kinds), data.draw(st.integers(1, len(kinds)))})
    result = simplified(model(f"float{start} t0", "\n".join(lines), outputs=outputs, **constants))
    assert len([op for op in ops(result) if op != "Identity"]) <= len(kinds)

"""Print docs/paddle-ops.md from the converters themselves.

python docs/make_paddle_ops.py > docs/paddle-ops.md
"""

from htpforge.paddle.convert import CONVERTERS
from htpforge.paddle.legacy_ops import LEGACY_OPS
from htpforge.paddle.refusals import CONTROL_FLOW, DATA_DEPENDENT


def code(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def row(name):
    converter = CONVERTERS[name]
    legacy = [old for old, form in LEGACY_OPS.items() if form.op == name]
    return f"| `{name}` | {code(legacy)} | {code(converter.attributes)} | {converter.note} |"


ROWS = "\n".join(map(row, sorted(CONVERTERS)))
print(f"""# Paddle ops

<!-- Generated: python docs/make_paddle_ops.py > docs/paddle-ops.md -->

`paddle_to_onnx` converts {len(CONVERTERS)} ops of `inference.json` and {len(LEGACY_OPS)} of \
`inference.pdmodel`.
An in-place form, such as `set_value_`, counts as its op. Whether the result runs on HTP is a second question,
which [qnn-ops.md](qnn-ops.md) answers.

## Converted

Each legacy op stands beside the op that it is read as. Values that Paddle passes as operands, such as a shape
or an axis, are read too, and are not listed as attributes.

| Op | Legacy ops | Attributes read | Notes |
|---|---|---|---|
{ROWS}

## Refused, because HTP cannot run them

[Cut the graph](paddle.md#cutting-the-graph) before these.

| Why | Ops |
|---|---|
| Control flow | {code(CONTROL_FLOW)} |
| The size of the output depends on the data | {code(DATA_DEPENDENT)} |""")

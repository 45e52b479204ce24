"""A decoder as ONNX, with the inputs and outputs that Genie fills.

The residual stream is rotated, as in QuaRot (Ashkboos et al., 2024). That changes no result and adds no op,
but spreads the few huge channels of such models over all, so that one 16-bit encoding holds them.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from htpforge.api import Progress, no_progress
from htpforge.language.checkpoint import Checkpoint
from htpforge.language.forms import ANGLES, LOGITS, MASK, TOKENS, cache, hidden, with_rows
from htpforge.language.settings import Settings
from htpforge.model.io import check_size
from htpforge.model.metadata import LANGUAGE
from htpforge.model.weights import is_large, to_tensor

OPSET = 23


def export(folder: Path, settings: Settings, progress: Progress = no_progress) -> onnx.ModelProto:
    """The prompt graph."""
    check_size(folder, 4 * settings.weights)
    g, s = _Writer(Checkpoint(folder), settings), settings
    table = "model.embed_tokens.weight"
    embedding = g.constant("embedding", rotated(g.checkpoint.take(table, s.vocabulary, s.width)))
    g.op("Gather", hidden(0), embedding, TOKENS)
    for number in range(s.layers):
        g.layer(number)
        progress("converting layers", number + 1, s.layers)
    x, gain = g.norm("norm", g.reshape("last", hidden(s.layers), -1, s.width))
    head = g.checkpoint.take(
        table if s.tied and "lm_head.weight" not in g.checkpoint else "lm_head.weight", s.vocabulary, s.width
    )
    g.reshape(LOGITS, g.gemm("lm_head", x, rotated(head * gain), None), 1, -1, s.vocabulary)
    g.checkpoint.refuse_leftovers()

    def caches(side: str) -> list[str]:
        return [name for number in range(s.layers) for name in cache(number, side)]

    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names]
        for names in ([TOKENS, MASK, *ANGLES, *caches("in")], [*caches("out"), LOGITS])
    )
    graph = helper.make_graph(g.nodes, "model", inputs, outputs, g.constants)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11, producer_name="htpforge"
    )
    model.metadata_props.add(key=LANGUAGE, value=json.dumps(s.record()))
    return with_rows(model, s, s.prompt_rows)


def rotated(rows: np.ndarray) -> np.ndarray:
    """Times an orthogonal matrix: seeded signs, Hadamard's for the width's power of two, Hartley's for the
    rest."""
    width = rows.shape[-1]
    even = math.gcd(width, 256)
    hadamard = (-1.0) ** np.bitwise_count(np.bitwise_and.outer(np.arange(even), np.arange(even)))
    turns = 2 * np.pi * np.outer(np.arange(width // even), np.arange(width // even)) * even / width
    hartley = ((np.cos(turns) + np.sin(turns)) / math.sqrt(width)).astype(np.float32)
    signs = np.array(1 - 2 * np.random.RandomState(0).randint(2, size=width), np.float32)
    mixed = (rows * signs).reshape(-1, even) @ hadamard.astype(np.float32)
    return (hartley @ mixed.reshape(-1, width // even, even)).reshape(rows.shape)


class _Writer:
    """A node has the name of its result. No shape in the graph names the number of rows."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.settings = checkpoint, settings
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def op(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, values: np.ndarray) -> str:
        self.constants.append(to_tensor(values, name, is_large(4 * self.settings.weights)))
        return name

    def reshape(self, name: str, x: str, *shape: int) -> str:
        return self.op("Reshape", name, x, self.constant(f"{name}.shape", np.array(shape, np.int64)))

    def gemm(self, name: str, x: str, weights: np.ndarray, bias: np.ndarray | None) -> str:
        biases = [] if bias is None else [self.constant(f"{name}.bias", bias)]
        return self.op("Gemm", name, x, self.constant(f"{name}.weight", weights), *biases, transB=1)

    def rms(self, name: str, x: str, gain: np.ndarray) -> str:
        return self.op(
            "RMSNormalization", name, x, self.constant(f"{name}.weight", gain), epsilon=self.settings.epsilon
        )

    def norm(self, name: str, x: str) -> tuple[str, np.ndarray]:
        """Its gain does not commute with the rotation, so the layers that read it take that in."""
        gain = self.checkpoint.take(f"model.{name}.weight", self.settings.width)
        return self.rms(name, x, np.ones_like(gain)), gain

    def _weights(self, name: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray | None]:
        bias = f"model.{name}.bias"
        weights = self.checkpoint.take(f"model.{name}.weight", outputs, inputs)
        return weights, self.checkpoint.take(bias, outputs) if bias in self.checkpoint else None

    def reading(
        self, name: str, normed: tuple[str, np.ndarray], outputs: int, factor: float = 1, order: Any = ...
    ) -> str:
        weights, bias = self._weights(name, outputs, self.settings.width)
        bias = None if bias is None else bias[order] * np.float32(factor)
        return self.gemm(name, normed[0], rotated(weights[order] * (normed[1] * np.float32(factor))), bias)

    def writing(self, name: str, x: str, inputs: int) -> str:
        weights, bias = self._weights(name, self.settings.width, inputs)
        turned = np.ascontiguousarray(rotated(np.ascontiguousarray(weights.T)).T)
        return self.gemm(name, x, turned, None if bias is None else rotated(bias))

    def layer(self, number: int) -> None:
        s, at = self.settings, f"layers.{number}"
        x = self.reshape(f"{at}.input", hidden(number), -1, s.width)
        x = self.op(
            "Add", f"{at}.attended", x, self._attention(number, self.norm(f"{at}.input_layernorm", x))
        )
        normed = self.norm(f"{at}.post_attention_layernorm", x)
        gate, up = (self.reading(f"{at}.mlp.{name}_proj", normed, s.hidden) for name in ("gate", "up"))
        gate = self.op("Mul", f"{at}.mlp.swish", gate, self.op("Sigmoid", f"{at}.mlp.sigmoid", gate))
        down = self.writing(f"{at}.mlp.down_proj", self.op("Mul", f"{at}.mlp.gated", gate, up), s.hidden)
        self.reshape(hidden(number + 1), self.op("Add", f"{at}.output", x, down), 1, -1, s.width)

    def _attention(self, number: int, normed: tuple[str, np.ndarray]) -> str:
        s, at = self.settings, f"layers.{number}.self_attn"
        angles = [self.reshape(f"{at}.{name[-3:]}", name, 1, -1, s.head // 2) for name in ANGLES]

        def heads(letter: str, count: int, factor: float = 1) -> str:
            order = np.arange(count * s.head)
            if s.family == "ernie4_5" and letter != "v":  # It pairs neighbours, and HTP's op the two halves.
                order = order.reshape(count, -1, 2).swapaxes(1, 2).ravel()
            has_norm = s.family == "qwen3" and letter != "v"
            x = self.reading(f"{at}.{letter}_proj", normed, len(order), 1 if has_norm else factor, order)
            x = self.reshape(f"{at}.{letter}_heads", x, 1, -1, count, s.head)
            if has_norm:
                gain = self.checkpoint.take(f"model.{at}.{letter}_norm.weight", s.head)
                x = self.rms(f"{at}.{letter}_norm", x, gain * np.float32(factor))
            x = self.op("Transpose", f"{at}.{letter}_rows", x, perm=[0, 2, 1, 3])
            return x if letter == "v" else self.op("RotaryEmbedding", f"{at}.{letter}_turned", x, *angles)

        (old_keys, old_values), (new_keys, new_values) = cache(number, "in"), cache(number, "out")
        queries = heads("q", s.heads, s.head**-0.5)
        queries = self.reshape(f"{at}.queries", queries, s.kv_heads, s.heads // s.kv_heads, -1, s.head)
        self.op("Transpose", new_keys, heads("k", s.kv_heads), perm=[1, 0, 3, 2])
        self.op("Transpose", new_values, heads("v", s.kv_heads), perm=[1, 0, 2, 3])
        keys = self.op("Concat", f"{at}.keys", old_keys, new_keys, axis=3)
        values = self.op("Concat", f"{at}.values", old_values, new_values, axis=2)
        scores = self.op("Add", f"{at}.masked", self.op("MatMul", f"{at}.scores", queries, keys), MASK)
        x = self.op("MatMul", f"{at}.mixed", self.op("Softmax", f"{at}.shares", scores, axis=-1), values)
        x = self.op(
            "Transpose",
            f"{at}.by_row",
            self.reshape(f"{at}.by_head", x, 1, s.heads, -1, s.head),
            perm=[0, 2, 1, 3],
        )
        return self.writing(
            f"{at}.o_proj", self.reshape(f"{at}.joined", x, -1, s.heads * s.head), s.heads * s.head
        )

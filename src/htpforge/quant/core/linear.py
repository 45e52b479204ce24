"""Convolutions and matrix products seen as one thing: for each group, a matrix times columns of inputs."""

import math
from dataclasses import dataclass

import numpy as np

from htpforge.model.static import Node, StaticModel
from htpforge.quant.core import ops


@dataclass(frozen=True)
class Linear:
    node: Node
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    @classmethod
    def of(cls, net: StaticModel, node: Node) -> "Linear | None":
        """None for a node that is not a linear layer in its plain form."""
        if not ops.has_weights(net, node):
            return None
        layer = cls(node, net.shape(node.inputs[0]), net.shape(node.inputs[1]), net.shape(node.outputs[0]))
        bias = node.input(2)
        is_plain = (
            (layer.is_convolution or len(layer.weight_shape) == 2)
            and (not bias or (bias in net.constants and net.shape(bias) == (layer.channels,)))
            and node.attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
            and node.attributes.get("output_shape") is None
            and node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1
            and not node.attributes.get("transA", 0)
        )
        return layer if is_plain else None

    @property
    def is_convolution(self) -> bool:
        return self.node.op in ("Conv", "ConvTranspose")

    @property
    def groups(self) -> int:
        return self.node.attributes.get("group", 1)

    @property
    def channel_axis(self) -> int:
        """Of the input and of the output."""
        return 1 if self.is_convolution else len(self.output_shape) - 1

    @property
    def channels(self) -> int:
        return self.output_shape[self.channel_axis]

    @property
    def positions(self) -> int:
        """How many columns one sample gives."""
        return math.prod(self.output_shape) // self.channels

    def matrices(self, weights: np.ndarray) -> np.ndarray:
        """The weights as [group, output channel, input channel and tap]."""
        if self.node.op == "ConvTranspose":
            weights = weights.reshape(self.groups, -1, *weights.shape[1:]).swapaxes(1, 2)
        elif not self.is_convolution and not self.node.attributes.get("transB", 0):
            weights = weights.T
        return weights.reshape(self.groups, self.channels // self.groups, -1)

    def weights(self, matrices: np.ndarray) -> np.ndarray:
        """The inverse of `matrices`."""
        if self.node.op == "ConvTranspose":
            matrices = matrices.reshape(*matrices.shape[:2], -1, *self.weight_shape[2:]).swapaxes(1, 2)
        elif not self.is_convolution and not self.node.attributes.get("transB", 0):
            matrices = matrices[0].T
        return np.ascontiguousarray(matrices.reshape(self.weight_shape), np.float32)

    def weight_peaks(self, weights: np.ndarray, inputs: int) -> np.ndarray:
        """Of a layer with one group: the largest weight over the taps, as [output channel, input channel]."""
        return np.abs(self.matrices(weights)[0]).reshape(self.channels, inputs, -1).max(2)

    def rescaled(self, weights: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Weights for inputs and outputs whose channels are multiplied by these factors."""
        matrices = self.matrices(weights) * outputs.reshape(self.groups, -1, 1)
        inputs = inputs.reshape(self.groups, 1, -1)
        return self.weights(matrices / inputs.repeat(matrices.shape[2] // inputs.shape[2], axis=2))

    def results(self, output: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The output at some positions, as [group, output channel, position]."""
        by_channel = np.moveaxis(output, self.channel_axis, 0).reshape(self.channels, -1)
        return by_channel.take(positions, axis=1).reshape(self.groups, -1, len(positions))

    def columns(self, source: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The inputs that make those results, as [group, input channel and tap, position]."""
        by_channel = np.moveaxis(source, self.channel_axis, 0).reshape(source.shape[self.channel_axis], -1)
        if not self.is_convolution:
            return by_channel.take(positions, axis=1)[None]
        index, inside = self._taps(positions)
        columns = by_channel.take(index, axis=1, mode="clip")
        if not inside.all():
            columns *= inside
        return columns.reshape(self.groups, -1, len(positions))

    def mean_column(self, channel_means: np.ndarray) -> np.ndarray:
        """About the mean of `columns`: a tap sees its channel's mean, unless it lies in the padding."""
        if self.node.op == "Conv" and not any(self.node.attributes.get("pads", ())):
            channel_means = channel_means.repeat(math.prod(self.weight_shape[2:]))
        elif self.is_convolution:
            positions = np.arange(self.positions)
            if self.positions > 4096:
                positions = np.random.RandomState(0).randint(self.positions, size=4096)
            channel_means = channel_means[:, None] * self._taps(positions)[1].mean(1)
        return channel_means.reshape(self.groups, -1, 1)

    def _taps(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each tap and position: where in the input it lies, and whether that is inside it."""
        kernel = self.weight_shape[2:]
        index, *places = np.unravel_index(positions, (self.output_shape[0], *self.output_shape[2:]))
        inside = np.ones((math.prod(kernel), len(positions)), bool)
        for place, tap, size, stride, dilation, pad in zip(
            places,
            np.indices(kernel).reshape(len(kernel), -1, 1),
            self.input_shape[2:],
            self.node.attributes.get("strides", [1] * len(kernel)),
            self.node.attributes.get("dilations", [1] * len(kernel)),
            self.node.attributes.get("pads", [0] * len(kernel))[: len(kernel)],
            strict=True,
        ):
            if self.node.op == "Conv":
                at = place * stride + tap * dilation - pad
            else:
                at, between = np.divmod(place + pad - tap * dilation, stride)
                inside &= between == 0
            inside &= (at >= 0) & (at < size)
            index = index * size + at
        return index, inside

"""A language model's logits over whole windows, a block at a time, and how two sets of them compare."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx

from htpforge.api import Progress, no_progress
from htpforge.language import forms
from htpforge.language.settings import Settings
from htpforge.model.static import StaticModel
from htpforge.parallel import in_order, thread_count
from htpforge.quant.core.run import CpuSession
from htpforge.quant.formats.qdq import from_qdq, is_quantized
from htpforge.quant.measure.simulate import simulated


def logits(
    model: onnx.ModelProto, settings: Settings, windows: list[np.ndarray], progress: Progress = no_progress
) -> Iterator[np.ndarray]:
    """As [token, vocabulary] for each window. A quantized model is simulated with HTP's arithmetic."""
    streams = windows
    for number, block in enumerate(forms.blocks(model, settings, windows[0].shape[1]), 1):
        net, label = StaticModel.of(block), "running the float model"
        if is_quantized(net):
            net, label = simulated(*from_qdq(net)), "simulating"
        results = _first_outputs(
            net, forms.window_feeds(block, settings, streams), is_head=number > settings.layers + 1
        )
        if number > settings.layers + 1:
            yield from (found[0] for found in results)
        else:
            streams = list(results)
        progress(label, number, settings.layers + 2)


def _first_outputs(
    net: StaticModel, feeds: Iterator[dict[str, np.ndarray]], *, is_head: bool
) -> Iterator[np.ndarray]:
    run: Callable[..., dict[str, np.ndarray]] = CpuSession(replace(net, outputs=net.outputs[:1]))
    found = map(run, feeds) if is_head else in_order(run, feeds, thread_count(0))  # Logits are large.
    return (each[net.outputs[0]] for each in found)


def token_scores(exact: np.ndarray, rough: np.ndarray, following: np.ndarray) -> np.ndarray:
    """For each token: both models' losses, their KL divergence, and whether they pick alike."""
    rows = []
    for a, b, token in zip(exact, rough, following, strict=False):
        a, b = (x - x.max() - np.log(np.exp(x - x.max()).sum(dtype=np.float64)) for x in (a, b))
        rows.append((-a[token], -b[token], np.exp(a) @ (a - b), a.argmax() == b.argmax()))
    return np.array(rows, np.float64)

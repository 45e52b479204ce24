"""Quantizing a language model one layer at a time, each on what the float layers before it give."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from htpforge.api import OptionError, Progress
from htpforge.language import forms
from htpforge.language.settings import Settings
from htpforge.model.encoding import Encoding
from htpforge.model.metadata import RECIPE
from htpforge.model.regions import substituted
from htpforge.model.static import StaticModel
from htpforge.parallel import in_order, thread_count
from htpforge.quant.core.assign import Grids, assign
from htpforge.quant.core.four_bits import with_four_bits
from htpforge.quant.core.ranges import measure
from htpforge.quant.core.read import read_model
from htpforge.quant.core.run import CpuSession
from htpforge.quant.core.scheme import PRECISIONS, Scheme, with_overrides
from htpforge.quant.formats.export import to_qdq
from htpforge.quant.improve.biases import with_biases
from htpforge.quant.improve.cache import evened, with_narrow_cache
from htpforge.quant.improve.clipping import with_headroom
from htpforge.quant.improve.correct import correct
from htpforge.quant.improve.equalize import Prepared
from htpforge.samples.store import Split, write_samples

MOST_TOKENS = 8192
_GENIES = {
    forms.MASK: Encoding.of("uint16", -forms.MASKED / 65535, 65535),
    **dict.fromkeys(forms.ANGLES, Encoding.of("uint16", 1 / 32767, 32768)),
}


def calibrate_decoder(
    model: onnx.ModelProto,
    settings: Settings,
    samples: Split,
    scheme: Scheme,
    overrides: Mapping[str, Mapping[str, Any]],
    recipe: str,
    progress: Progress,
) -> onnx.ModelProto:
    asked = with_overrides(StaticModel.of(model), scheme, overrides)  # Each name must match somewhere.
    if any(
        each not in (PRECISIONS["w4a16"], PRECISIONS["w8a16"])
        for each in (asked.default, *asked.layers.values())
    ):
        raise OptionError(
            "precision", "a language model takes w8a16 or w4a16.", "Use those, in `overrides` too."
        )
    length, pinned, done = samples[0][forms.TOKENS].shape[1], dict(_GENIES), []
    streams = [feed[forms.TOKENS] for feed in samples.spread(max(MOST_TOKENS // length, 1))]
    for layer, block in enumerate(forms.blocks(model, settings, length), -1):
        net, is_layer = read_model(block), 0 <= layer < settings.layers
        own = scheme if is_layer else replace(scheme, default=PRECISIONS["w8a16"])
        own = with_four_bits(
            net, with_overrides(net, replace(own, grids=pinned), overrides, must_match=False)
        )
        with tempfile.TemporaryDirectory() as folder:
            feeds = zip(samples.sources, forms.window_feeds(block, settings, streams), strict=False)
            reaching = write_samples(Path(folder), net.inputs, feeds, []).calibration
            fitted, grids = _quantized(net, settings, layer if is_layer else None, own, reaching, recipe)
            if layer < settings.layers:
                run = CpuSession(net.part(net.nodes, net.outputs[:1]))
                streams = [found[net.outputs[0]] for found in in_order(run, reaching, thread_count(0))]
        pinned[net.outputs[0]] = grids.tensors[net.outputs[0]]
        done.append(forms.with_rows(to_qdq(fitted, grids).to_onnx(), settings, settings.prompt_rows))
        progress("quantizing layers", layer + 2, settings.layers + 2)
    whole = substituted(model, done)
    whole.metadata_props.add(key=RECIPE, value=recipe)
    return whole


def _quantized(
    net: StaticModel, settings: Settings, layer: int | None, scheme: Scheme, samples: Split, recipe: str
) -> tuple[StaticModel, Grids]:
    if layer is not None:
        net = with_biases(evened(net, settings, layer, samples.spread(4)))
    measured = measure(net, samples)
    grids = assign(net, scheme, with_headroom(Prepared(net, scheme, measured)).measured)
    if layer is not None:
        grids = with_narrow_cache(net, layer, grids, measured)
    is_fitted = recipe == "accurate" and (layer is not None or scheme.four_bits)
    return correct(net, scheme, grids, samples)[:2] if is_fitted else (net, grids)

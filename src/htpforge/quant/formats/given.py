"""Encodings that the user gives, in a file of AIMET's: formats 0.6.1, 1.0.0 and 2.0.0."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from htpforge.api import OptionError
from htpforge.errors import did_you_mean, some
from htpforge.model.encoding import Encoding
from htpforge.model.ops import Role
from htpforge.model.static import Node, StaticModel
from htpforge.quant.core import ops
from htpforge.quant.core.scheme import FP16, Precision, Scheme

EXPORT_AGAIN = "Export 8- or 16-bit encodings, per tensor or per channel, from the model of `simplify`."


def with_encodings(net: StaticModel, scheme: Scheme, path: Path, whole: StaticModel | None = None) -> Scheme:
    """The file may also name the tensors of `whole`, which `net` is a part of."""
    try:
        entries = read_entries(path)
        _check_names(whole or net, entries)
        entries = {copy: entries[name] for copy, name in net.copies.items() if name in entries} | entries
        grids = {name: _grid(net, name, entry) for name, entry in entries.items() if _is_used(net, name)}
        layers: dict[str, Precision] = {}
        for node in net.nodes:
            if (precision := _precision(net, scheme, grids, layers, node)) is not None:
                layers[node.name] = precision
    except _Refused as refused:
        raise OptionError("encodings", f"{path.name}: {refused.args[0]}", refused.args[1]) from None
    return replace(scheme, layers=layers, grids={name: grid for name, grid in grids.items() if grid})


class _Refused(Exception):
    """The cause, and the fix."""


def read_entries(path: Path) -> dict[str, Encoding | None]:
    """None stands for a float tensor."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise _Refused(
            f"cannot be read as JSON: {cause}.", "Give the `.encodings` file that AIMET exported."
        ) from None
    entries, name = {}, None
    try:
        if document.get("producer", {}).get("rescaled_tensors"):
            raise _Refused(
                "these are the encodings of a model whose channels `recipe: accurate` rescaled.",
                "Reuse the QDQ model beside it with `precision: keep`, or write them with `recipe: fast`.",
            )
        for name, raw in _sections(document):
            entries[str(name)] = _entry(name, raw)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        place = "the file" if name is None else f"the entry for '{name}', or the one after it,"
        cause = f"has no {error}" if isinstance(error, KeyError) else "is not in a format of AIMET's"
        raise _Refused(f"{place} {cause}.", EXPORT_AGAIN) from None
    return entries


def _sections(document: Any) -> Iterator[tuple[str, Any]]:
    version = str(document.get("version", "0.6.1"))
    if version.split(".")[0] not in ("0", "1", "2"):
        raise _Refused(f"its format is {version}.", "Export format 0.6.1, 1.0.0 or 2.0.0.")
    titles = ["encodings"] if "encodings" in document else ["activation_encodings", "param_encodings"]
    for section in [document[title] for title in titles if title in document] or [document[titles[0]]]:
        yield from section.items() if isinstance(section, dict) else ((raw["name"], raw) for raw in section)


def _entry(name: str, raw: Any) -> Encoding | None:
    if isinstance(raw, list):
        return _from_v0(name, raw)
    if raw.get("block_size") or raw.get("enc_type") in ("PER_BLOCK", "LPBQ"):
        raise _Refused(f"'{name}' is quantized in blocks, which htpforge does not support.", EXPORT_AGAIN)
    return _from_v2(name, raw) if "output_dtype" in raw else _from_v1(name, raw)


def _checked(
    name: str, bits: int, scale: Any = None, zero: Any = None, signed: bool = False, axis: int | None = None
) -> Encoding | None:
    """`zero` counts from the lowest integer, also where that is negative."""
    if bits not in ((16, 32) if scale is None else (8, 16, 32)):
        raise _Refused(f"'{name}' has {bits} bits, which htpforge does not support.", EXPORT_AGAIN)
    if scale is None:
        return None
    scales = np.array(scale, np.float64).ravel()
    zeros = np.broadcast_to(np.array(zero, np.float64).ravel(), scales.shape)
    if not (scales.size and np.all((scales > 1e-38) & (scales < 1e38))):
        raise _Refused(f"'{name}' has a scale that is not a positive number.", EXPORT_AGAIN)
    if not np.all((zeros >= 0) & (zeros < 2**bits) & (zeros == np.rint(zeros))):
        raise _Refused(f"'{name}' has an offset that leaves 0 off its grid.", EXPORT_AGAIN)
    return Encoding.of(f"{'u' * (not signed)}int{bits}", scales, zeros - signed * 2 ** (bits - 1), axis)


def _from_v0(name: str, channels: list[Any]) -> Encoding | None:
    bits = int(channels[0]["bitwidth"])
    if channels[0].get("dtype", "int").lower() == "float":
        return _checked(name, bits)
    scales = [
        c["scale"] if "scale" in c else (c["max"] - c["min"]) / (2 ** min(bits, 32) - 1) for c in channels
    ]
    zeros = [
        -c["offset"] if "offset" in c else -round(c["min"] / (scale or 1))
        for c, scale in zip(channels, scales, strict=True)
    ]
    return _checked(name, bits, scales, zeros, str(channels[0].get("is_symmetric")).lower() == "true")


def _from_v1(name: str, raw: Any) -> Encoding | None:
    if raw["dtype"].lower() == "float":
        return _checked(name, int(raw["bw"]))
    zeros = -np.array(raw["offset"], float)
    return _checked(name, int(raw["bw"]), raw["scale"] or [], zeros, bool(raw.get("is_sym")))


def _from_v2(name: str, raw: Any) -> Encoding | None:
    kind, bits = re.fullmatch(r"(uint|int|float)(\d\d?)\w*", raw["output_dtype"]).groups()  # type: ignore[union-attr]
    if kind == "float":
        return _checked(name, int(bits))
    zeros = np.array(raw.get("y_zero_point") or 0, float) + (2 ** (int(bits) - 1) if kind == "int" else 0)
    axis = None if raw.get("axis") is None else int(raw["axis"])
    return _checked(name, int(bits), raw["y_scale"] or [], zeros, kind == "int", axis)


def _check_names(net: StaticModel, entries: dict[str, Encoding | None]) -> None:
    known = [*net.types, *net.constants]
    if unknown := sorted(set(entries) - set(known), key=list(entries).index):
        listed = some([f"'{name}'" for name in unknown], 5)
        advice = "`simplify` folds some tensors away: run AIMET on its model, or drop those entries."
        raise _Refused(
            f"the model has no tensor named {listed}.", f"{did_you_mean(unknown[0], known)} {advice}".strip()
        )


def _role(net: StaticModel, name: str) -> Role:
    if name not in net.constants:
        return Role.OPERAND
    node = net.readers[name][0]
    return ops.role(net, node, list(node.inputs).index(name))


def _is_used(net: StaticModel, name: str) -> bool:
    """A bias always takes 32 bits, at the scale that HTP adds it in."""
    is_read_constant = net.is_float_constant(name) and bool(net.readers[name])
    return net.is_activation(name) or (is_read_constant and _role(net, name) not in (Role.BIAS, Role.SETTING))


def _grid(net: StaticModel, name: str, entry: Encoding | None) -> Encoding | None:
    if entry is None:
        return None
    if entry.bits == 32:
        raise _Refused(f"'{name}' has 32 bits, which only a bias can have.", EXPORT_AGAIN)
    is_weight = _role(net, name) is Role.WEIGHT
    zeros = entry.zero_point - entry.limits[0]
    is_centred = is_weight and bool(np.all(zeros == 2 ** (entry.bits - 1)))
    if entry.scale.size == 1:
        if is_centred and entry.signed:
            return Encoding.of(entry.dtype, entry.scale)
        return Encoding.of(f"uint{entry.bits}", entry.scale, zeros)
    axis = ops.weight_axis(net, net.readers[name][0]) if is_weight else None
    if axis is None or not is_centred:
        raise _Refused(
            f"'{name}' is encoded per channel, which HTP takes only for a layer's symmetric weights.",
            "Export it per tensor.",
        )
    if entry.axis not in (None, axis, axis - len(net.shape(name))):
        raise _Refused(
            f"'{name}' has its scales along axis {entry.axis}, but HTP takes them only along the output "
            f"channels, which are axis {axis}.",
            "Export it per output channel, or per tensor.",
        )
    if entry.scale.size != net.shape(name)[axis]:
        raise _Refused(
            f"'{name}' has {entry.scale.size} scales for {net.shape(name)[axis]} output channels.",
            EXPORT_AGAIN,
        )
    return Encoding.of(f"int{entry.bits}", entry.scale, 0, axis)


def _precision(
    net: StaticModel,
    scheme: Scheme,
    grids: dict[str, Encoding | None],
    layers: dict[str, Precision],
    node: Node,
) -> Precision | None:
    """A layer's precision, if the file implies one. AIMET leaves out fused and moved tensors."""

    def bits(name: str) -> int:
        return grid.bits if (grid := grids[name]) else 0

    name = node.outputs[0]
    while name not in grids and (reader := net.only_reader(name)) and ops.clip_bounds(net, reader):
        name = reader.outputs[0]
    source = node.inputs[0] if node.inputs else ""
    if name in grids:
        activations = bits(name)
    elif ops.keeps_grid(node) and source in grids:
        activations = bits(source)
    elif ops.keeps_grid(node) and source in net.producer:
        return layers.get(net.producer[source].name)
    else:
        activations = None
    given = [name for name in node.inputs if name in grids and _role(net, name) in (Role.WEIGHT, Role.GAIN)]
    if not given:
        return (
            None
            if activations is None
            else Precision(min(scheme.default.weights or 8, activations), activations)
        )
    weights = bits(given[0])
    if activations is None:
        activations = weights and max(weights, scheme.default.activations or 16)
    if weights > activations:
        kind = f"{activations}-bit" if activations else "float"
        raise _Refused(
            f"{node} has {weights}-bit weights with {kind} activations, which HTP does not take.",
            "Use w8a8, w8a16, w16a16, or floats for both.",
        )
    return Precision(weights, activations) if weights else FP16

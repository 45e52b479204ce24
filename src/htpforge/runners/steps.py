"""A language model's binaries, called as Genie calls them: a prompt, then a token at a time."""

import numpy as np

from htpforge.language import forms
from htpforge.language.settings import Settings
from htpforge.qnn.compile.context import Info
from htpforge.runners.base import Runner


def run_part(runner: Runner, info: Info, settings: Settings, stream: np.ndarray) -> np.ndarray:
    """One binary's result for a stream of the prompt graph's rows and some more, as [1, row, ...]."""
    (prompt, token), start = info["graphs"], 0
    held: dict[str, np.ndarray] = {}
    results = []
    while start < stream.shape[1]:
        graph, rows = (token, 1) if start else (prompt, settings.prompt_rows)
        first, *others = (port["source"] for port in graph["inputs"])
        feed = {each["name"]: np.zeros(each["shape"], np.float32) for each in others}
        for name, values in held.items():
            feed[name][tuple(map(slice, values.shape))] = values
        feed |= forms.positions(settings, start, rows, settings.context_length - rows)
        found = next(runner.run(graph["name"], [feed | {first["name"]: stream[:, start : start + rows]}]))
        for layer in range(settings.layers):
            for old, new, axis in zip(
                forms.cache(layer, "in"), forms.cache(layer, "out"), (3, 2), strict=True
            ):
                if new in found:
                    held[old] = np.concatenate([held[old], found[new]], axis) if start else found[new]
        results.append(found[graph["outputs"][0]["source"]["name"]])
        start += rows
    return np.concatenate(results, 1)

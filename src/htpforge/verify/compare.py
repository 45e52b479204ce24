"""Running one graph of a binary beside its float model, and saying how far apart they are."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from htpforge.api import Progress, no_progress
from htpforge.errors import UserError
from htpforge.evaluation.evaluate import Case, Evaluation
from htpforge.functions import function_name
from htpforge.graph.check import unused_inputs
from htpforge.model.arrays import Feed
from htpforge.quant.measure.parts import Part, Parts
from htpforge.runners.base import Runner
from htpforge.runtime import Session, cpu_session
from htpforge.samples.store import Split
from htpforge.verify import previews
from htpforge.verify.answers import describe_task
from htpforge.verify.metrics import DB_LIMIT, Score, score
from htpforge.verify.pairing import paired

Metric = Callable[[Feed, Feed], float]
_SHOWN_SAMPLES = 3
_SAME_DB = 50


@dataclass(frozen=True)
class _Result:
    index: int
    feed: Feed
    expected: Feed
    actual: Feed
    scores: Mapping[str, Score]
    rows: Mapping[str, tuple[int, int]]  # see `paired`

    @property
    def sqnr_db(self) -> float:
        return min(found.sqnr_db for found in self.scores.values())


def compare(
    runner: Runner,
    graph: str,
    model: onnx.ModelProto,
    samples: Split,
    *,
    parts: Parts | None = None,
    metric: Metric | None = None,
    evaluation: Evaluation | None = None,
    bgr: bool = False,
    picked: Mapping[str, int] | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """The `outputs`, `metric`, `task` and `worst_samples` of a graph's entry in accuracy.json."""
    scores: list[Mapping[str, Score]] = []
    by_part = {name: dict.fromkeys(found, Score()) for name, found in (parts or {}).items()}
    measured: list[float] = []
    worst: list[_Result] = []
    cases: list[Case] = []
    rows = {name: np.zeros(2, int) for name in picked or ()}
    for result in _run(runner, graph, model, samples, picked or {}):
        for name, counts in result.rows.items():
            rows[name] += counts
        source = samples.sources[result.index]
        if evaluation:
            cases += evaluation.cases(result.index, source, result.feed, result.expected, result.actual)
        scores.append(result.scores)
        for name, totals in by_part.items():
            for part in totals:
                totals[part] += score(part.of(result.expected[name]), part.of(result.actual[name]))
        if metric:
            measured.append(_measure(metric, result, source))
        worst = sorted([*worst, result], key=lambda kept: kept.sqnr_db)[:_SHOWN_SAMPLES]
        progress("emulating", len(scores), len(samples))
    return {
        "outputs": [
            _describe_output(name, values.dtype, [each[name] for each in scores], samples)
            | (
                {"parts": [_describe_part(*each) for each in by_part[name].items()]}
                if name in by_part
                else {}
            )
            | (_describe_rows(*rows[name].tolist()) if name in rows else {})
            for name, values in worst[0].expected.items()
        ],
        "metric": {"name": function_name(metric), "value": round(float(np.mean(measured)), 6)}
        if metric
        else None,
        "task": describe_task(evaluation, cases, samples, bgr) if evaluation else None,
        "worst_samples": [_describe_sample(result, samples, bgr) for result in worst],
    }


def agree(one: onnx.ModelProto, other: onnx.ModelProto, samples: Split) -> bool:
    """Whether two float models give the same outputs, but for rounding."""
    try:
        sessions = [(cpu_session(model), unused_inputs(model, samples.input_names)) for model in (one, other)]
        results = [[session.run(None, feed | more) for session, more in sessions] for feed in samples]
        return all(score(a, b).sqnr_db > _SAME_DB for pair in results for a, b in zip(*pair, strict=True))
    except Exception:  # They take or give other tensors.
        return False


def _run(
    runner: Runner, graph: str, model: onnx.ModelProto, samples: Split, picked: Mapping[str, int]
) -> Iterator[_Result]:
    session, names = cpu_session(model), [output.name for output in model.graph.output]
    results, unused = runner.run(graph, samples), unused_inputs(model, samples.input_names)
    for index, feed in enumerate(samples):
        expected = dict(zip(names, _run_float(session, feed | unused, samples.sources[index]), strict=True))
        actual = next(results)
        wanted, got, rows = paired(expected, actual, picked)
        scores = {name: score(wanted[name], got[name]) for name in names}
        yield _Result(index, feed, expected, actual, scores, rows)


def _run_float(session: Session, feed: Feed, source: str) -> list[np.ndarray]:
    try:
        outputs = session.run(None, feed)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise UserError(f"{source}: the float model fails on it: {error}", "Mend or remove it.") from None
    if not all(np.isfinite(values).all() for values in outputs):
        raise UserError(
            f"{source}: the float model itself gives NaN or infinity for it.",
            "Check the preprocessing, or remove the sample.",
        )
    return outputs


def _measure(metric: Metric, result: _Result, source: str) -> float:
    fix = "It is called as f(expected, actual), with two maps of output arrays, and returns a number."
    try:
        value = float(metric(result.expected, result.actual))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{source}: the metric {function_name(metric)} failed with {cause}", fix) from None
    if not math.isfinite(value):
        raise UserError(f"{source}: the metric {function_name(metric)} returned {value}.", fix)
    return value


def _describe_output(name: str, dtype: np.dtype, scores: list[Score], samples: Split) -> dict[str, Any]:
    total = sum(scores, Score())
    worst = min(range(len(scores)), key=lambda index: scores[index].sqnr_db)
    agreement = total.top1_agreement
    return {
        "name": name,
        "discrete": dtype.kind != "f",
        "sqnr_db": round(total.sqnr_db, 2),
        "cosine": round(total.cosine, 6),
        "top1_agreement": None if agreement is None else round(agreement, 6),
        "worst_sample": {"source": samples.sources[worst], "sqnr_db": round(scores[worst].sqnr_db, 2)},
    }


def _describe_rows(found: int, total: int) -> dict[str, Any]:
    return {"paired_rows": [found, total]} | ({"sqnr_db": 0.0, "cosine": 0.0} if total and not found else {})


def _describe_part(part: Part, total: Score) -> dict[str, Any]:
    """Samples on which a part is all zero say nothing about it."""
    sqnr_db = total.sqnr_db if total.signal else DB_LIMIT
    return {
        "name": str(part),
        "axis": part.axis,
        "channels": list(part.channels),
        "sqnr_db": round(sqnr_db, 2),
    }


def _describe_sample(result: _Result, samples: Split, bgr: bool) -> dict[str, Any]:
    pictures = (previews.picture(values, bgr=bgr) for values in result.feed.values())
    return {
        "source": samples.sources[result.index],
        "sqnr_db": round(result.sqnr_db, 2),
        "image": next(filter(None, pictures), None),
        "outputs": [
            previews.side_by_side(n, values, result.actual[n]) for n, values in result.expected.items()
        ],
    }

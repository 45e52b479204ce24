"""report.html: one page with no script, which loads nothing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from htpforge.language import wording as language
from htpforge.model.placement import cpu_lines, where_it_runs
from htpforge.qnn.latency import basis
from htpforge.release import drawings, provenance, wording
from htpforge.release.bundle import Manifest, by_graph
from htpforge.release.tradeoffs import plot_tradeoffs

_SHOWN_LAYERS = 5


def render_report(manifest: Manifest, accuracies: Sequence[Mapping[str, Any]]) -> str:
    """`accuracies` has the accuracy.json of each of the manifest's binaries."""
    rows = []
    for binary, accuracy in zip(manifest["binaries"], accuracies, strict=True):
        measured = by_graph(accuracy)
        for graph in binary["graphs"]:
            label = f"{wording.label(binary)} {'-'.join(graph['axes'].values())}".strip()
            label += f" {graph['name']}" * ([g["axes"] for g in binary["graphs"]].count(graph["axes"]) > 1)
            rows.append(
                {"label": label, "binary": binary, "graph": graph, "measured": measured[graph["name"]]}
            )
    is_plain = "language_models" not in manifest and not any("placement" in row["binary"] for row in rows)
    return _render(
        "report.html.jinja",
        manifest=manifest,
        rows=rows,
        sections=_sections(rows),
        tradeoffs=list(plot_tradeoffs(rows if is_plain else [])),
        basis=basis,
        where_it_runs=where_it_runs,
        cpu_lines=cpu_lines,
        stages=drawings.draw_stages(provenance.tasks_in(manifest)),
        box_height=drawings.BOX_HEIGHT,
        warnings=provenance.warnings_in(manifest),
        tools=provenance.tools_in(manifest),
        sources=provenance.sources_in(manifest),
        random=any(row["graph"]["accuracy"]["samples"]["random"] for row in rows),
    )


def render_failure(accuracy: Mapping[str, Any], faults: Sequence[str], advice: Sequence[str]) -> str:
    """The page that a failed gate leaves."""
    sections = [_figures(graph) for graph in accuracy["graphs"]]
    return _render("failure.html.jinja", accuracy=accuracy, faults=faults, advice=advice, sections=sections)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(wording=wording, language_lines=language.lines, **values)


def _figures(measured: Mapping[str, Any]) -> dict[str, Any]:
    layers = measured["layers"]
    ranked = sorted(layers, key=lambda layer: min(layer["weights_db"], layer["activations_db"]))
    plot = drawings.plot_layers(layers) if layers else None
    return {"measured": measured, "plot": plot, "worst_layers": ranked[:_SHOWN_LAYERS]}


def _sections(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Variants with the same interface and results, as chips often have, share a section."""
    sections: list[dict[str, Any]] = []
    for row in rows:
        graph, measured = row["graph"], row["measured"]
        facts = (graph["inputs"], graph["outputs"], measured)
        section = next((known for known in sections if known["facts"] == facts), None)
        if section is None:
            section = {"id": f"graph-{len(sections) + 1}", "facts": facts, "labels": [], "graph": graph}
            section |= _figures(measured)
            sections.append(section)
        section["labels"].append(row["label"])
        row["section"] = section["id"]
    return sections

"""Lower a model to QNN graphs, and write them in the formats of Qualcomm's converter."""

from collections.abc import Sequence
from typing import Any

from htpforge import Context, Input, OptionError, Output, Planned, UserError, stage
from htpforge.model.staged import external_data, model_outputs, save_model
from htpforge.schemas import load


def check(options: dict[str, Any], upstream: Sequence[Planned]) -> dict[str, Any]:
    """Adds whether the model may need several graphs, and so an output for the others."""
    if any(task.uses == "hf_to_onnx" for task in upstream):
        parts = options.get("parts", 1)
        if (part := options.get("part", 1 if parts == 1 else 0)) not in range(1, parts + 1):
            raise OptionError(
                "part",
                f"part must be one of 1 to {parts}.",
                f"Write `part: ${{matrix.part}}`, with `part: {list(range(1, parts + 1))}` in the matrix.",
            )
        return options | {"several": True, "part": part, "parts": parts}
    for name in filter(options.__contains__, ("part", "parts")):
        raise OptionError(name, "only a language model is split into parts.", f"Remove `{name}`.")
    is_split = any(task.uses == "simplify" and task.options.get("cpu_fallback") for task in upstream)
    return options | {"several": True} if is_split else options


def _is_whole(options: dict[str, Any]) -> bool:
    return "parts" not in options


def _write_part(ctx: Context) -> None:
    """Of a language model: its prompt graph, and its token graph. Names and layouts are Genie's."""
    from htpforge.language.forms import graph_name, part_of, with_rows
    from htpforge.language.settings import Settings
    from htpforge.model.io import load as load_model
    from htpforge.qnn.formats.files import write_further, write_graph
    from htpforge.qnn.lowering import lower

    model, outputs, place = (
        load_model(ctx.inputs["model"]),
        ctx.outputs,
        (ctx.options["part"], ctx.options["parts"]),
    )
    if not (settings := Settings.of(model.metadata_props)):
        raise UserError(
            "the model has lost the metadata that hf_to_onnx gave it.", "Keep its `metadata_props`."
        )
    if place[1] > settings.layers:
        raise OptionError(
            "parts", f"{settings.layers} layers do not make {place[1]} parts.", "Lower `parts`."
        )
    part = part_of(model, settings, *place)
    del model
    graphs = (
        lower(with_rows(part, settings, rows), name=graph_name(settings, rows, *place), io_layout="source")
        for rows in (settings.prompt_rows, 1)
    )
    write_graph(next(graphs), outputs["cpp"], outputs["weights"], outputs["net"])
    write_further(graphs, outputs["more"])


@stage(
    inputs={
        "model": Input("qdq_onnx", related=external_data),
        "float_model": Input("static_onnx", optional=True, related=external_data, when=_is_whole),
    },
    outputs={
        "cpp": Output("model.cpp", "qnn_graph"),
        "weights": Output("model.bin", "qnn_graph"),
        "net": Output("model_net.json", "qnn_graph"),
        "more": Output("more", "qnn_graph", when=lambda options: "several" in options, minor=True),
        **model_outputs("aligned", "model_aligned", "aligned_onnx", when=_is_whole),
    },
    options=load("stages/qnn_codegen"),
    packages=["numpy", "onnx", "onnxruntime"],
    check=check,
)
def qnn_codegen(ctx: Context) -> None:
    from htpforge.model.io import load as load_model
    from htpforge.model.io import save
    from htpforge.model.regions import Placement, hollowed, pieces
    from htpforge.qnn.formats.align import align
    from htpforge.qnn.formats.files import HOST, write_further, write_graph
    from htpforge.qnn.lowering import lower

    inputs, outputs, options = ctx.inputs, ctx.outputs, ctx.options
    if not _is_whole(options):
        _write_part(ctx)
        return
    model = load_model(inputs["model"])
    parts, is_split = pieces(model), bool(Placement.of(model))
    if is_split and "more" not in outputs:
        raise UserError(
            "the model has nodes on the CPU.", "List the simplify stage that split it in `needs`."
        )
    names = [options["graph_name"] + f"_{number}" * (len(parts) > 1) for number in range(len(parts))]
    io_names = "distinct" if is_split else options.get("io_names", "source")
    graphs = (
        lower(part, name=name, io_layout=options["io_layout"], io_names=io_names)
        for part, name in zip(parts, names, strict=True)
    )
    write_graph(first := next(graphs), outputs["cpp"], outputs["weights"], outputs["net"])
    if "more" in outputs:
        write_further(graphs, outputs["more"])
    if is_split:
        save(hollowed(model, names), outputs["more"] / HOST, outputs["more"] / "host.data")
    del model, parts, graphs
    save_model(
        ctx, "aligned", align(pieces(load_model(inputs.get("float_model", inputs["model"])))[0], first)
    )

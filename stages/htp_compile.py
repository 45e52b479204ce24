"""Compile QNN graphs into one HTP context binary for a SoC, describe it, and wrap it for ONNX Runtime."""

from htpforge import Context, Input, Output, stage
from htpforge.model.staged import external_data
from htpforge.qnn.compile.target import check_target, weights_beside
from htpforge.qnn.sdk.library import WHEEL, library_tools
from htpforge.qnn.socs import Target, check_sharing, find_soc
from htpforge.schemas import load


def warm_up() -> None:
    """The engine may call this in the stage's process, before its turn."""
    from htpforge.qnn.sdk.process import start_ahead

    start_ahead()


@stage(
    inputs={
        "graph": Input(
            "qnn_graph",
            many=True,
            when=lambda options: options["backend"] == "native",
            related=lambda net: [weights_beside(net)],
        ),
        "model": Input(
            "qdq_onnx", many=True, when=lambda options: options["backend"] == "ort", related=external_data
        ),
    },
    outputs={
        "context": Output("context.bin", "context"),
        "info": Output("context.json", "context"),
        "wrapper": Output("model_ctx.onnx", "context", each=True, refers_to=("context",)),
        "unshared": Output("context.unshared.bin", "context", when=lambda options: options["share_weights"]),
    },
    options=load("stages/htp_compile"),
    packages=["onnx", "onnxruntime", WHEEL],
    tools=lambda options: library_tools(options.get("sdk")),
    check=check_target,
    deliverable=True,
)
def htp_compile(ctx: Context) -> None:
    from htpforge.model.io import load as load_model
    from htpforge.model.io import save
    from htpforge.qnn.compile.binary import build_binary, build_fastest
    from htpforge.qnn.compile.context import write_info
    from htpforge.qnn.compile.wrapper import wrap, wrap_whole
    from htpforge.qnn.formats.files import HOST

    artifacts = ctx.artifacts["model" if ctx.options["backend"] == "ort" else "graph"]
    binary, info = build_fastest(artifacts, ctx.options, ctx.progress)
    if ctx.options.get("tune"):
        chip = find_soc(info["soc"]).estimated_on.name
        ctx.note(f"optimization {info['optimization']}, {info['vtcm_mb']} MB of VTCM, by {chip}'s estimate")
    if ctx.options["share_weights"]:  # The emulator cannot load shared weights, so it gets the binary above.
        check_sharing(find_soc(info["soc"]), len(info["graphs"]))
        ctx.outputs["unshared"].write_bytes(binary)
        twin = info["sha256"]
        target = Target.of(info["soc"], info["vtcm_mb"], info["optimization"], len(info["graphs"]) > 1)
        binary, info = build_binary(artifacts, ctx.options, target)
        if info["shared_weights_bytes"]:
            info["unshared_sha256"] = twin
    ctx.outputs["context"].write_bytes(binary)
    for artifact in artifacts:
        graphs = [graph for graph in info["graphs"] if graph["axes"] == artifact.axes]
        wrapper = ctx.outputs.get(f"wrapper.{artifact.variant}") or ctx.outputs["wrapper"]
        if "more" in artifact.files and (host := artifact.files["more"] / HOST).exists():
            whole, entry = wrap_whole(info, graphs, load_model(host), "context.bin")
            info.setdefault("placement", []).append(entry | {"wrapper": wrapper.name})
            save(whole, wrapper, wrapper.with_suffix(".data"))
        else:
            wrapper.write_bytes(wrap(info, graphs[0], "context.bin").SerializeToString())
    write_info(info, ctx.outputs["info"])

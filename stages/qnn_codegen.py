"""Lower a model to one QNN graph, and write it in the formats of Qualcomm's converter."""

from htpforge import Context, Input, Output, stage
from htpforge.schemas import load


@stage(
    inputs={"model": Input("qdq_onnx"), "float_model": Input("static_onnx", optional=True)},
    outputs={
        "cpp": Output("model.cpp", "qnn_graph"),
        "weights": Output("model.bin", "qnn_graph"),
        "net": Output("model_net.json", "qnn_graph"),
        "aligned": Output("model_aligned.onnx", "aligned_onnx"),
    },
    options=load("stages/qnn_codegen"),
    packages=["numpy", "onnx", "onnxruntime"],
)
def qnn_codegen(ctx: Context) -> None:
    from htpforge.model.io import load as load_model
    from htpforge.qnn.formats.align import align
    from htpforge.qnn.formats.files import write_graph
    from htpforge.qnn.lowering import lower

    inputs, outputs = ctx.inputs, ctx.outputs
    graph = lower(
        load_model(inputs["model"]), name=ctx.options["graph_name"], io_layout=ctx.options["io_layout"]
    )
    write_graph(graph, outputs["cpp"], outputs["weights"], outputs["net"])
    aligned = align(load_model(inputs.get("float_model", inputs["model"])), graph)
    outputs["aligned"].write_bytes(aligned.SerializeToString())

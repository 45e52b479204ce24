"""Lower a model to one QNN graph, and write it in the formats of Qualcomm's converter."""

from htpforge import Context, Input, Output, stage
from htpforge.model.staged import external_data, model_outputs, save_model
from htpforge.schemas import load


@stage(
    inputs={
        "model": Input("qdq_onnx", related=external_data),
        "float_model": Input("static_onnx", optional=True, related=external_data),
    },
    outputs={
        "cpp": Output("model.cpp", "qnn_graph"),
        "weights": Output("model.bin", "qnn_graph"),
        "net": Output("model_net.json", "qnn_graph"),
        **model_outputs("aligned", "model_aligned", "aligned_onnx"),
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
    save_model(ctx, "aligned", align(load_model(inputs.get("float_model", inputs["model"])), graph))

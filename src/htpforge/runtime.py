"""ONNX Runtime on the CPU, set up so that results do not depend on the number of cores."""

from pathlib import Path

import onnxruntime


def cpu_session(model: bytes | Path, *, optimize: bool = False) -> onnxruntime.InferenceSession:
    """A one-thread session. Unless `optimize` is set, it runs the graph exactly as written."""
    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # malloc reuses what an earlier session freed; an arena cannot.
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

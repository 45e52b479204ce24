"""The child process of `ort_backend`: it compiles model.onnx, in its folder, into model_ctx.onnx."""

import sys
from pathlib import Path


def main(libraries: str, soc_id: str, vtcm_mb: str, optimization: str, profile: str) -> None:
    import onnxruntime
    import onnxruntime_qnn

    # A provider refuses libraries older than itself, so an unpacked wheel's own comes first.
    own = Path(libraries, Path(onnxruntime_qnn.get_library_path()).name)
    plugin = str(own) if own.is_file() else onnxruntime_qnn.get_library_path()
    onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, plugin)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.EP_NAME]
    provider = {
        "backend_path": str(Path(libraries, "libQnnHtp.so")),
        "soc_model": soc_id,
        "vtcm_mb": vtcm_mb,
        "htp_graph_finalization_optimization_mode": optimization,
        "offload_graph_io_quantization": "1",
    }
    if profile:
        provider |= {"profiling_level": "basic", "profiling_file_path": profile}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_embed_mode", "0")
    options.add_session_config_entry("ep.context_file_path", "./model_ctx.onnx")
    options.add_provider_for_devices(devices, provider)
    # From bytes: given a path, the provider puts a hash of it in the graph's name.
    onnxruntime.InferenceSession(Path("model.onnx").read_bytes(), options, enable_fallback=False)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:  # The provider's errors have no common base. The parent shows the message.
        sys.exit(str(error))

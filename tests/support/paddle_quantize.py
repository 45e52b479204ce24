"""Paddle's own post-training quantization of a line classifier. Started by `support.paddle`."""

import os
import sys

os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112

import numpy as np
import paddle
from paddle.static.quantization import PostTrainingQuantization


class Noise(paddle.io.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        return {"x": np.random.default_rng(seed).uniform(-1, 1, (3, 48, 192)).astype(np.float32)}


if __name__ == "__main__":
    paddle.enable_static()
    names = {"model_filename": "inference.pdmodel", "params_filename": "inference.pdiparams"}
    loader = paddle.io.DataLoader(Noise(), batch_size=1, return_list=True)
    executor = paddle.static.Executor(paddle.CPUPlace())
    quantizer = PostTrainingQuantization(
        executor, sys.argv[1], data_loader=loader, algo="abs_max", onnx_format=True, batch_nums=2, **names
    )
    quantizer.quantize()
    quantizer.save_quantized_model(sys.argv[2], **names)

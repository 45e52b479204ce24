"""Runs models in Paddle's own predictor. Started as a process of its own by `support.paddle`."""

import pickle
import sys
from pathlib import Path

from paddle import inference


def predict(graph, weights, feed):
    config = inference.Config(str(graph), str(weights))
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(1)
    predictor = inference.create_predictor(config)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(feed[name])
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps([predict(*job) for job in pickle.loads(file.read_bytes())]))

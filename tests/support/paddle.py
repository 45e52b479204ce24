"""Paddle itself as the judge of a conversion, and seeded weights for models that come without any."""

import importlib.util
import math
import pickle
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from htpforge.paddle.convert import read_program
from htpforge.paddle.locate import locate
from htpforge.paddle.messages import TensorMessage
from htpforge.paddle.program import DTYPE_CODES
from support import REPO, require


def run_with_paddle(module, *arguments):
    """Run a module under tests/ as a script. Paddle never loads into the test process."""
    require(importlib.util.find_spec("paddle"), "install paddlepaddle==3.3.1")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=REPO / "tests", capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]


def paddle_outputs(jobs):
    """Paddle's outputs, as a list of arrays, for each (model folder, feed). One call starts Paddle once."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "jobs.pickle")
        found = [(locate(Path(folder).resolve()), feed) for folder, feed in jobs]
        file.write_bytes(pickle.dumps([(str(f.graph), str(f.weights), feed) for f, feed in found]))
        run_with_paddle("support.paddle_oracle", file)
        return pickle.loads(file.read_bytes())


def weights_file(arrays):
    """The bytes of a .pdiparams file that holds these arrays, by parameter name."""
    codes = {name: code for code, name in DTYPE_CODES.items()}
    records = []
    for _, array in sorted(arrays.items()):
        description = TensorMessage(dtype=codes[array.dtype.name], dims=array.shape).SerializeToString()
        records += [bytes(16), struct.pack("<i", len(description)), description, array.tobytes()]
    return b"".join(records)


def with_seeded_weights(source, destination, seed=0):
    """Copy a graph-only model to `destination`, with random weights that keep its activations alive."""
    shutil.copytree(source, destination, copy_function=shutil.copyfile, dirs_exist_ok=True)
    Path(destination).chmod(0o755)
    files = locate(Path(destination))
    program = read_program(files.graph)
    roles = {
        name: (op.type, i) for op in program.ops for i, name in enumerate(op.inputs) if type(name) is str
    }
    random = np.random.default_rng(seed)
    arrays = {}
    for name, declared in sorted(program.parameters.items()):
        shape, (op, position) = declared.shape, roles.get(name, ("", 0))
        if (op, position) in {("batch_norm", 2), ("batch_norm", 3), ("layer_norm", 1)} or op == "multiply":
            array = random.uniform(0.8, 1.2, shape)
        elif len(shape) > 1:
            fan_in = math.prod(shape[1:]) if op.endswith("conv2d") else shape[0]
            array = random.standard_normal(shape, np.float32) * math.sqrt(1.3 / fan_in)
        else:
            array = random.normal(0, 0.1, shape)
        arrays[name] = array.astype(declared.dtype)
    files.weights.write_bytes(weights_file(arrays))
    return Path(destination)

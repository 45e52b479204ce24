"""Build Paddle and ONNX models into Qualcomm HTP context binaries.

The names in `__all__` are the whole public Python surface: what it takes to write a stage type.
"""

import os

from htpforge.api import Artifact, Context, Input, OptionError, Output, Planned, stage
from htpforge.errors import UserError

__all__ = [
    "Artifact",
    "Context",
    "Input",
    "OptionError",
    "Output",
    "Planned",
    "UserError",
    "__version__",
    "stage",
]
__version__ = "0.2.0"

# Linux builds of ONNX Runtime send telemetry unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

"""Runs this bundle's golden pairs for this chip, with ONNX Runtime. On x86-64 Linux it uses the emulator.

pip install numpy onnxruntime onnxruntime-qnn && python examples/run.py [--soc SM8650]
"""

import argparse
import functools
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import onnxruntime_qnn as qnn

ROOT = Path(__file__).resolve().parents[1]
LEAST_DB = 40


def binaries_for(chip: str | None) -> list[Any]:
    """The manifest's entries. By default for this machine's chip, or on x86-64 for the first."""
    binaries = json.loads((ROOT / "manifest.json").read_bytes())["binaries"]
    own = Path("/sys/devices/soc0/machine")
    usual = binaries[0]["soc"] if platform.machine() == "x86_64" else own.read_text() if own.exists() else "?"
    chip = (chip or usual).strip().upper()
    if found := [binary for binary in binaries if chip.startswith(tuple(binary["chips"]))]:
        return found
    sys.exit(f"There is no binary for {chip}. Give --soc one of {sorted({b['soc'] for b in binaries})}.")


@functools.cache
def devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]


@functools.cache
def session(wrapper: str, soc_id: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    settings = {
        "backend_path": qnn.get_qnn_htp_path(),
        "soc_model": str(soc_id),
        "htp_performance_mode": "burst",
    }
    options.add_provider_for_devices(devices(), settings)
    return onnxruntime.InferenceSession(ROOT / wrapper, options)


def golden(pair: Any, side: str, ports: list[Any]) -> dict[str, np.ndarray]:
    """As the wrapper has them. The files hold the bytes of the binary's `ports`, or else of a whole model."""
    found = {
        name: np.fromfile(ROOT / x["file"], x["dtype"]).reshape(x["shape"]) for name, x in pair[side].items()
    }
    for port in ports:
        values, source = found.pop(port["name"]), port["source"]
        if encoding := port["encoding"]:
            values = (values.astype(np.float64) + encoding["offset"]) * encoding["scale"]
        values = values.transpose(source["permutation"] or None).reshape(source["shape"])
        found[source["name"]] = values.astype(source["dtype"], order="C")
    return found


def check(binary: Any, wrapper: str, pair: Any, inputs: list[Any], outputs: list[Any]) -> bool:
    expected, passed = golden(pair, "outputs", outputs), True
    results = session(wrapper, binary["soc_id"]).run(list(expected), golden(pair, "inputs", inputs))
    for (name, wanted), found in zip(expected.items(), results, strict=True):
        noise = np.square(wanted * 1.0 - found).sum() if wanted.shape == found.shape else np.inf
        is_close = noise <= np.square(wanted * 1.0).sum() / 10 ** (LEAST_DB / 10)
        print(f"{wrapper} {name}: {'OK' if is_close else 'DIFFERENT'}")
        passed &= bool(is_close)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soc")
    results = []
    for binary in binaries_for(parser.parse_args().soc):
        wholes = {name: whole for whole in binary.get("placement", ()) for name in whole["graphs"]}
        for graph in (graph for graph in binary["graphs"] if "golden" in graph and graph["wrapper"]):
            if not (whole := wholes.get(graph["name"])):
                results.append(
                    check(binary, graph["wrapper"], graph["golden"], graph["inputs"], graph["outputs"])
                )
            elif whole["golden"] and graph["name"] == whole["graphs"][0]:
                results.append(check(binary, graph["wrapper"], whole["golden"], [], []))
    if not results:
        sys.exit("No wrapper has a golden pair. check.c tests the graphs by themselves.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())

"""`htpforge align MODEL NET_JSON`: give a float model the inputs and outputs of its QNN graph."""

import argparse
from pathlib import Path

from htpforge.errors import UserError
from htpforge.model.io import load
from htpforge.qnn.formats.align import align
from htpforge.qnn.formats.files import read_graph


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the float ONNX model")
    parser.add_argument(
        "net", type=Path, metavar="NET_JSON", help="model_net.json, from qnn_codegen or Qualcomm's converter"
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="default: <model's name>_aligned.onnx, in this folder"
    )


def run(args: argparse.Namespace) -> None:
    model, graph = load(args.model), read_graph(args.net)
    output = args.output or Path(f"{args.model.resolve().stem}_aligned.onnx")
    if output.exists() and (output.samefile(args.model) or output.samefile(args.net)):
        raise UserError(
            f"{output} is one of the inputs, and would be overwritten.", "Choose another --output."
        )
    try:
        aligned = align(model, graph)
    except UserError as error:
        raise UserError(f"{args.net} and {args.model}: {error.message}", error.fix) from None
    output.write_bytes(aligned.SerializeToString())
    print(f"Wrote {output}")

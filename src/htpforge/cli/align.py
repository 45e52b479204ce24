"""`htpforge align MODEL NET_JSON`: give a float model the inputs and outputs of its QNN graph."""

import argparse
from pathlib import Path

from htpforge.errors import UserError
from htpforge.model.io import external_files, load, save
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
    data = output.with_name(f"{output.name}.data")
    sources = [args.model, args.net, *(external_files(args.model) if args.model.is_file() else ())]
    for written in (output, data):
        if written.exists() and any(map(written.samefile, sources)):
            raise UserError(
                f"{written} is one of the inputs, and would be overwritten.", "Choose another --output."
            )
    try:
        aligned = align(model, graph)
    except UserError as error:
        raise UserError(f"{args.net} and {args.model}: {error.message}", error.fix) from None
    save(aligned, output, data)
    print(f"Wrote {output}")

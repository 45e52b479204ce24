"""The `htpforge` command. Each subcommand is a module here with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import io
import sys

from htpforge import UserError, __version__

COMMANDS = {
    "init": "write a working model repo for a model",
    "doctor": "check this host and its toolchain",
    "status": "say what doit would run, and why",
    "graph": "draw the pipeline's stages",
    "cache": "show, verify or prune the store",
    "jobs": "list a matrix's jobs as JSON, for CI",
    "pin": "print the pinned form of an input URL",
    "socs": "list the known SoCs",
    "inspect": "describe a context binary or a model_net.json",
    "run": "try a context binary on the emulator",
    "generate": "answer a prompt with a language model's bundle, through Genie on the emulator",
    "profile": "say which parts of a graph take the time",
    "wrap": "write the ONNX wrapper for a context binary",
    "align": "give a float model the inputs and outputs of its QNN graph",
    "check": "verify a release bundle, or name what HTP cannot run of a model",
    "device-test": "run a bundle's golden pairs on a device, and time them",
    "diff": "compare two release bundles",
    "freeze": "keep the current calibrations in the repo, for every CPU to build from",
    "reproduce": "rebuild from nothing in another folder, and compare",
}


def main(argv: list[str] | None = None) -> int:
    try:
        return _main(argv)
    except KeyboardInterrupt:
        return 130


def _main(argv: list[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell is no reason to fail.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="htpforge", description="Tools around a build. To build, run doit.")
    parser.add_argument("--version", action="version", version=f"htpforge {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if words[:1] == [name]:  # Import only the chosen one: some of them load onnx.
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.configure(subparser)
            subparser.set_defaults(handler=module.run)
    args = parser.parse_args(words)
    try:
        return args.handler(args) or 0
    except UserError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:
        sys.stderr.close()
    except OSError as error:
        print(f"{error.filename or args.command}: {error.strerror or error}.", file=sys.stderr)
    return 1

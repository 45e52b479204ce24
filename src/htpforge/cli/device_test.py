"""`htpforge device-test BUNDLE --device URL`: a bundle's golden pairs and latency on a device."""

import argparse
import json
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.qnn.latency import in_words
from htpforge.qnn.socs import find_soc
from htpforge.release.reading import check_bundle, read_member
from htpforge.runners.device.identity import Identity
from htpforge.runners.device.runner import Device
from htpforge.runners.device.shell import Shell
from htpforge.runners.golden import difference, made_up
from htpforge.runners.whole import as_stored


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="the .tar.gz, or the folder that it was unpacked into")
    parser.add_argument("--device", required=True, metavar="URL", help="ssh://user@board or adb://SERIAL")
    parser.add_argument("--runtime", metavar="FOLDER", help="Qualcomm's libraries for it (default: its own)")
    parser.add_argument("--soc", help="its chip, if it does not say")


def run(args: argparse.Namespace) -> None:
    shell, manifest = Shell.of(args.device), check_bundle(args.bundle)
    identity, wrong = Identity.of(shell), 0
    print(f"{args.device}: {identity}")
    for binary in _binaries_for(args, identity, manifest["binaries"]):
        info = json.loads(
            read_member(args.bundle, str(PurePosixPath(binary["path"]).with_name("context.json")))
        )
        stored = info | {"graphs": list(map(as_stored, info["graphs"]))}
        with Device(
            read_member(args.bundle, binary["path"]), stored, args.device, args.runtime, identity
        ) as device:
            print(
                f"{binary['path']}: QNN {device.qnn_version}; copied {', '.join(device.copied) or 'nothing'}"
            )
            wrong += sum(not _test(args.bundle, device, graph) for graph in binary["graphs"])
    if wrong:
        raise UserError(
            f"{args.device}: {wrong} graph{'s' * (wrong > 1)} did not give what the emulator gave.",
            "Use the runtime of the release that compiled it. Then run `verify` with `device`, "
            "to see what it costs.",
        )
    print("OK, on an emulator: this says nothing about a device." if identity.is_emulator else "OK")


def _binaries_for(args: argparse.Namespace, identity: Identity, binaries: list[Any]) -> list[Any]:
    soc, known = find_soc(args.soc) if args.soc else identity.soc, sorted({each["soc"] for each in binaries})
    if not soc and len(known) > 1 and not identity.is_emulator:
        raise UserError(
            f"{args.device} names no known chip.", f"Give --soc: the bundle has {', '.join(known)}."
        )
    if found := [each for each in binaries if not soc or each["soc_id"] == soc.id]:
        return found
    assert soc
    raise UserError(
        f"{args.device} is a {soc.name} (HTP v{soc.arch}), "
        f"but {args.bundle} has binaries for {', '.join(known)}.",
        f"Add {soc.name} to the pipeline's `soc`, and release again.",
    )


def _test(bundle: Path, device: Device, graph: Any) -> bool:
    def side(name: str) -> Feed:
        files = graph["golden"][name].items()
        return {
            n: np.frombuffer(read_member(bundle, x["file"]), x["dtype"]).reshape(x["shape"]) for n, x in files
        }

    feed, verdicts = side("inputs") if "golden" in graph else made_up(graph), []
    found = next(device.run(graph["name"], [feed]))
    if "golden" in graph:
        expected = side("outputs")
        verdicts = [
            difference(port, expected[port["name"]], found[port["name"]]) for port in graph["outputs"]
        ]
    print(
        f"  {graph['name']}: {', '.join(words for _, words in verdicts) or 'it runs; it has no golden pair'}"
    )
    if times := device.milliseconds(graph["name"], feed):
        estimate = f"; estimated {in_words(graph['profile'])}" if "profile" in graph else ""
        print(f"    median {times['median_ms']:.3g} ms, 90th percentile {times['p90_ms']:.3g} ms{estimate}")
    return all(is_close for is_close, _ in verdicts)

"""`htpforge profile [GRAPH]`: which parts of a graph take the time, by the compiler's estimate."""

import argparse
from collections import Counter
from pathlib import Path

from htpforge.errors import UserError, some
from htpforge.pipeline.model import ARTIFACTS
from htpforge.qnn.compile.breakdown import stretches
from htpforge.qnn.compile.estimate import estimate
from htpforge.qnn.compile.listing import aligned
from htpforge.qnn.compile.target import weights_beside
from htpforge.qnn.formats.files import read_graph
from htpforge.qnn.latency import basis
from htpforge.qnn.profile import latency_of
from htpforge.qnn.socs import STAND_IN, Target

_NET = "model_net.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", type=Path, nargs="?", help=f"a {_NET} or its folder (default: this repo's)")
    parser.add_argument("--soc", default=STAND_IN, help=f"the chip (default: {STAND_IN})")
    parser.add_argument("--vtcm-mb", type=int, help="as on htp_compile")
    parser.add_argument("--optimization", type=int, choices=[1, 2, 3], default=3, help="as on htp_compile")
    parser.add_argument("--parts", type=int, default=10, help="how many to cut it into (default: 10)")
    parser.add_argument("--sdk", type=Path, help="use this SDK folder's libraries")


def run(args: argparse.Namespace) -> None:
    if args.parts < 1:
        raise UserError(f"--parts is {args.parts}.", "Ask for 1 or more.")
    target, net = Target.of(args.soc, args.vtcm_mb, args.optimization), _find_net(args.graph)
    graph = read_graph(net, weights_beside(net))
    whole = estimate(graph, target, args.sdk)
    latency = latency_of(whole, target.soc)
    (low, high), total = latency["latency_range_ms"], latency["latency_ms"]
    print(
        f"{graph.name} on {target.soc.name}: {total:.3g} ms, from {low:.3g} to {high:.3g} ({basis(latency)})."
    )
    print(
        f"DDR: {whole.ddr_read_bytes:,} bytes read, {whole.ddr_write_bytes:,} written and "
        f"{whole.spill_bytes:,} spilled. Ops without a cost: {whole.uncosted_ops}.\n"
    )
    table = [["ms", "share", "from", "to", "ops"]]
    for each in stretches(
        graph,
        args.parts,
        lambda part: (whole if part is graph else estimate(part, target, args.sdk)).microseconds,
    ):
        kinds = Counter(node.type.removeprefix("ElementWise") for node in each.nodes).most_common()
        ops = some([f"{count} {kind}" for kind, count in kinds], 4)
        table.append(
            [f"{total * each.share:.3f}", f"{each.share:.0%}", each.nodes[0].name, each.nodes[-1].name, ops]
        )
    print("\n".join(aligned(table)))


def _find_net(given: Path | None) -> Path:
    """A binary holds no graph that could be cut, so for one in artifacts/ it is the repo's."""
    if given and given.exists() and given.name.endswith("_net.json"):
        return given
    given = given or Path(ARTIFACTS)
    if not given.exists():
        raise UserError(f"There is no {given}.", f"Run doit first, or name a {_NET}.")
    places = [
        given,
        given / ARTIFACTS,
        *(folder for folder in given.absolute().parents if folder.name == ARTIFACTS),
    ]
    for folder in filter(Path.is_dir, places):
        found = [net for depth in range(3) for net in sorted(folder.glob("*/" * depth + _NET))]
        if len(found) > 1:
            raise UserError(f"{folder} has several graphs.", f"Name one: {some(list(map(str, found)), 8)}.")
        if found:
            return found[0]
    raise UserError(f"{given} holds no QNN graph.", f"Name the {_NET} that qnn_codegen wrote.")

"""Small graphs on the emulator, one for each combination of some choices."""

from itertools import product

from hunt import RIGHT, Target, verdicts_for
from random_graph import RandomGraph

NARROW, WIDE, HALF = Target("SM8650", "w8a8"), Target("SM8650", "w8a16"), Target("SM8650", "fp16")


def wrong(target, build, *choices):
    graphs = {}
    for seed, case in enumerate(product(*choices)):
        build(graphs.setdefault(case, RandomGraph(seed, target.precision)), *case)
    return {case: text for case, text in verdicts_for(graphs, target).items() if text != RIGHT}

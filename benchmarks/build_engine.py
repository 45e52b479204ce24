"""The build engine beside plain doit, DVC and Snakemake, on chains of `cp` stages.

    python benchmarks/build_engine.py [--dvc PATH] [--snakemake PATH] [--slow]

DVC and Snakemake are taken from PATH unless named, and left out if absent. Install them apart from htpforge.
DVC needs minutes to build 300 stages, so its columns for them stay empty without --slow.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

DOIT = str(Path(sys.executable).with_name("doit"))
OURS, PLAIN, DVC, SNAKEMAKE = "htpforge", "doit", "DVC", "Snakemake"
UNOBSERVED = ["env", "HTPFORGE_OBSERVE=off", DOIT]


@dataclass
class Case:
    stages: int
    source: str = "source.bin"  # Or the folder `samples`, which the first stage lists.
    source_bytes: int = 100


@dataclass
class Cost:
    seconds: float
    cpu: float
    megabytes: float


def steps(case):
    """Each stage's name, input, output and command. A large source is read, but not copied on."""
    first = "ls {0} > {1}" if case.source == "samples" else "head -c 100 {0} > {1}"
    for index in range(case.stages):
        is_plain = index or case == Case(case.stages)
        source = f"s{index - 1}.out" if index else case.source
        yield f"s{index}", source, f"s{index}.out", "cp {0} {1}" if is_plain else first


def write_htpforge(folder, case):
    (folder / "pyproject.toml").write_text('[tool.doit]\nloader = "htpforge"\n')
    lines = ["version: 1", "stages:"]
    for name, source, output, command in steps(case):
        given = f"{{stage: {source.removesuffix('.out')}, output: o}}" if source != case.source else source
        lines += [f"  {name}:", f"    inputs: {{i: {given}}}", f"    outputs: {{o: {output}}}"]
        lines.append("    run: " + command.format("${inputs.i}", "${outputs.o}"))
    (folder / "pipeline.yaml").write_text("\n".join(lines) + "\n")


def write_doit(folder, case):
    (folder / "dodo.py").write_text(f"""
import glob

def task_chain():
    for name, source, output, command in {list(steps(case))}:
        files = glob.glob("samples/*") if source == "samples" else [source]
        yield dict(basename=name, file_dep=files, targets=[output], actions=[command.format(source, output)])
""")


def write_dvc(folder, case):
    lines = ["stages:"]
    for name, source, output, command in steps(case):
        lines += [f"  {name}:", f"    cmd: {command.format(source, output)}"]
        lines += [f"    deps: [{source}]", f"    outs: [{output}]"]
    (folder / "dvc.yaml").write_text("\n".join(lines) + "\n")


def write_snakemake(folder, case):
    rules = [f'rule all:\n    input: "s{case.stages - 1}.out"\n']
    for name, source, output, command in steps(case):
        rules.append(f'rule {name}:\n    input: "{source}"\n    output: "{output}"')
        rules.append(f'    shell: "{command.format(source, output)}"\n')
    # Snakemake walks a chain by recursion.
    (folder / "Snakefile").write_text("\n".join(["import sys", "sys.setrecursionlimit(10**5)", *rules]))


WRITERS = {OURS: write_htpforge, PLAIN: write_doit, DVC: write_dvc, SNAKEMAKE: write_snakemake}


class Bench:
    def __init__(self, scratch, commands, slow):
        self.scratch = scratch
        self.commands = commands
        self.slow = slow
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HTPFORGE_")}
        self.env |= {"DVC_NO_ANALYTICS": "1", "DVC_SITE_CACHE_DIR": str(scratch / "dvc-site")}

    def run(self, command, folder):
        with tempfile.TemporaryFile() as log:
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, env=self.env, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
            process.returncode = status
            if status:
                log.seek(0)
                sys.exit(f"{command} failed:\n{log.read()[-2000:].decode(errors='replace')}")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)

    def source(self, case):
        """A folder with the case's source, made once."""
        folder = self.scratch / f"{case.source}-{case.source_bytes}"
        if not folder.exists():
            (folder / "samples").mkdir(parents=True)
            for index in range(5000 if case.source == "samples" else 0):
                (folder / f"samples/{index}.raw").write_bytes(os.urandom(case.source_bytes))
            with open(folder / "source.bin", "wb") as file:
                file.truncate(case.source_bytes)
        return folder

    def project(self, tool, case):
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        shutil.copytree(self.source(case), folder, copy_function=os.link, dirs_exist_ok=True)
        WRITERS[tool](folder, case)
        if tool == DVC:
            self.run([self.commands[DVC][0], "init", "--no-scm", "-q"], folder)
            (folder / ".dvc/config").write_text("[core]\nno_scm = true\ncheck_update = false\n")
        return folder

    def measure(self, case, tools, cold_runs=1):
        """Costs of cold runs and of no-ops. Tools take turns; the slow ones run once."""
        tools = [t for t in tools if t in self.commands and (t != DVC or case.stages < 100 or self.slow)]
        cold, noop = {tool: [] for tool in tools}, {tool: [] for tool in tools}
        folders = {}
        for turn in range(cold_runs):
            turns = [tool for tool in tools if turn == 0 or tool in (OURS, PLAIN)]
            folders |= {tool: self.project(tool, case) for tool in turns}
            for tool in turns:
                cold[tool].append(self.run(self.commands[tool], folders[tool]))
        for turn in range(9 if case.stages < 1000 else 3):
            for tool in (tool for tool in tools if turn == 0 or tool in (OURS, PLAIN)):
                noop[tool].append(self.run(self.commands[tool], folders[tool]))
        return cold, noop

    def observing(self, case, turns=5):
        """Costs of cold runs that observe what tasks read, and of ones that do not."""
        runs = [[self.run(c, self.project(OURS, case)) for c in ([DOIT], UNOBSERVED)] for _ in range(turns)]
        return zip(*runs, strict=True)

    def peak_memory(self):
        """Of a build that hashes a 1 GB input and stores a copy of it, and of one that restores that."""
        folder = self.project(OURS, Case(1, source_bytes=10**9))
        text = (folder / "pipeline.yaml").read_text()
        (folder / "pipeline.yaml").write_text(text.replace("head -c 100", "cat"))
        built = self.run([DOIT], folder)
        shutil.rmtree(folder / "artifacts")
        return max(built.megabytes, self.run([DOIT], folder).megabytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dvc", default=shutil.which("dvc"))
    parser.add_argument("--snakemake", default=shutil.which("snakemake"))
    parser.add_argument("--slow", action="store_true", help="also run DVC on 300 stages")
    parser.add_argument("--cpu", action="store_true", help="report CPU seconds, for a busy machine")
    args = parser.parse_args()
    commands = {OURS: [DOIT], PLAIN: [DOIT]}
    commands |= {DVC: [os.path.abspath(args.dvc), "repro", "-q"]} if args.dvc else {}
    commands |= {SNAKEMAKE: [os.path.abspath(args.snakemake), "--cores", "1", "-q"]} if args.snakemake else {}

    def median(costs):
        return statistics.median(cost.cpu if args.cpu else cost.seconds for cost in costs)

    def row(label, costs, target):
        cells = [f"{median(costs[tool]):.2f}" if tool in costs else "" for tool in WRITERS]
        ratio = median(costs[OURS]) / median(costs[PLAIN])
        print(f"| {label} | {' | '.join(cells)} | {ratio:.2f} | {target} |", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), commands, args.slow)
        print(
            f"| {'CPU seconds' if args.cpu else 'Seconds'} | {' | '.join(WRITERS)} | Ratio to doit | Target |"
        )
        print("|---" * (len(WRITERS) + 3) + "|")
        row("No-op, 6 stages", bench.measure(Case(6), WRITERS)[1], 1.5)
        cold, noop = bench.measure(Case(300), WRITERS, cold_runs=3)
        row("No-op, 300 stages", noop, 1.2)
        row("No-op, 6 stages, a 1 GB input", bench.measure(Case(6, source_bytes=10**9), WRITERS)[1], 2)
        row("No-op, 6 stages, 5,000 sample files", bench.measure(Case(6, "samples"), WRITERS)[1], 2)
        row("Cold, 300 stages", cold, 3)
        large_cold, large_noop = bench.measure(Case(3000), [OURS])
        print("\n| htpforge | Measured | Target |\n|---|---|---|")
        for label, large, small in (("Cold", large_cold, cold), ("No-op", large_noop, noop)):
            print(
                f"| {label}, 3,000 stages over 300 | {median(large[OURS]) / median(small[OURS]):.1f} | 12 |"
            )
        observed, unobserved = map(median, bench.observing(Case(300)))
        print(f"| Cold, 300 stages, over the same without observing | {observed / unobserved:.2f} | 1.2 |")
        print(f"| Peak MB to hash, store and restore 1 GB | {bench.peak_memory():.0f} | 150 |")


if __name__ == "__main__":
    main()

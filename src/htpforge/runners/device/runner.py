"""Run a context binary on a device, with run.c there."""

import contextlib
import hashlib
import io
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from shlex import quote
from typing import IO, Self

import numpy as np

from htpforge.errors import UserError
from htpforge.model.arrays import Feed
from htpforge.qnn.compile.context import Info, find_graph
from htpforge.qnn.sdk import library
from htpforge.qnn.sdk.process import reasons_in
from htpforge.runners.base import Arrays, decode, encode
from htpforge.runners.device import program
from htpforge.runners.device.identity import GET_RUNTIME, Identity, for_architecture, runtime_files
from htpforge.runners.device.shell import Shell
from htpforge.runners.emulator import loadable
from htpforge.sources.receipt import sha256_of

WARM_UP, TIMED = 10, 100
_READY = b"htpforge is ready\n"
_ENDED = "htpforge's program ended with"
_DSP_FOLDERS = "/vendor/dsp/cdsp;/vendor/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp"


class Device:
    """The Runner for a `device` address.

    `runtime` is a folder on this machine; without it, the device's own.
    """

    def __init__(
        self,
        binary: Path | bytes,
        info: Info,
        url: str,
        runtime: str | Path | None = None,
        known: Identity | None = None,
    ) -> None:
        self._shell, self._info = Shell.of(url), info
        self.identity = known or Identity.of(self._shell)
        self.name = "emulator" if self.identity.is_emulator else "device"
        self.copied: list[str] = []
        self._check_chip()
        files = runtime_files(runtime, self.identity.system)
        if files and not self.identity.is_emulator:
            files = for_architecture(files, info["arch"], runtime)
        binary = loadable(binary, info) if self.identity.is_emulator else binary
        if self.identity.is_emulator and _sha256(binary) == info["sha256"] and info["shared_weights_bytes"]:
            raise UserError(f"{url} is an emulator, which cannot load shared weights.", "Use a real device.")
        start = self._install(files)
        self.qnn_version = self._check_runtime(start)
        path = f"{self._shell.folder}/{_sha256(binary)[:32]}.bin"
        self._copy({"context.bin": (path, binary)})
        self._errors: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = self._shell.start(f'{start} {path}; echo "{_ENDED} $?" >&2', self._errors)
        if _READY not in iter(self._replies.readline, b""):
            raise self._failure()

    @property
    def _replies(self) -> IO[bytes]:
        assert self._process.stdout
        return self._process.stdout

    def run(self, graph: str, feeds: Iterable[Arrays]) -> Iterator[Feed]:
        return (self._ask(graph, feed, 1)[0] for feed in feeds)

    def milliseconds(self, graph: str, feed: Arrays) -> dict[str, float] | None:
        """Of graphExecute, after a warm-up. An emulator's times would mean nothing."""
        if self.identity.is_emulator:
            return None
        median, slow = np.percentile(self._ask(graph, feed, WARM_UP + TIMED)[1][WARM_UP:] / 1e6, [50, 90])
        return {"median_ms": round(float(median), 4), "p90_ms": round(float(slow), 4), "runs": TIMED}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()
        self._errors.close()

    def _close(self) -> None:
        """The program ends when its input does."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=10) if not self._replies.closed else None
        self._process.kill()
        self._process.wait()

    def _ask(self, graph: str, feed: Arrays, runs: int) -> tuple[Feed, np.ndarray]:
        entry, requests = find_graph(self._info, graph), self._process.stdin
        assert requests
        parts = [_blob(entry["name"].encode()), struct.pack("<Q", runs)]
        parts += [_blob(port["name"].encode()) + _blob(encode(port, feed)) for port in entry["inputs"]]
        try:
            requests.writelines(parts)
            requests.flush()
            found = {self._take().decode(): self._take() for _ in entry["outputs"]}
            times = np.frombuffer(self._take(), "<u8")
        except (OSError, EOFError, struct.error):
            raise self._failure() from None
        return {port["source"]["name"]: decode(port, found[port["name"]]) for port in entry["outputs"]}, times

    def _take(self) -> bytes:
        [size] = struct.unpack("<Q", self._replies.read(8))
        if len(data := self._replies.read(size)) < size:
            raise EOFError
        return data

    def _check_chip(self) -> None:
        soc, wanted = self.identity.soc, self._info
        if soc and soc.id != wanted["soc_id"]:
            raise UserError(
                f"{self._shell.url} is a {soc.name} (HTP v{soc.arch}), but the binary is for {wanted['soc']} "
                f"({wanted['arch']}).",
                f"Build with `soc: {soc.name}`, or use another device.",
            )

    def _install(self, files: Mapping[str, Path]) -> str:
        """The command that starts the program, with these libraries.

        Folders are named after their content.
        """
        root, system = self._shell.folder, self.identity.system
        folder, run = (
            f"{root}/runtime-{_digest(files.values())}",
            f"{root}/run-{system}-{_digest(program.SOURCES)}",
        )
        self._copy(
            {"run": (run, None), **{name: (f"{folder}/{quote(name)}", file) for name, file in files.items()}}
        )
        return (
            f'LD_LIBRARY_PATH={folder}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" '
            f'ADSP_LIBRARY_PATH={folder}";${{ADSP_LIBRARY_PATH:-{_DSP_FOLDERS}}}" {run}'
        )

    def _copy(self, files: Mapping[str, tuple[str, Path | bytes | None]]) -> None:
        """Those that are not there yet.

        None stands for the program. A file gets its name only once it is whole.
        """
        tests = "; ".join(
            f"[ -f {path} ] && echo has={number}" for number, (path, _) in enumerate(files.values())
        )
        there = self._shell.run(tests)[1].splitlines()
        for number, (name, (path, content)) in enumerate(files.items()):
            if f"has={number}" in there:
                continue
            with _opened(program.build(self.identity.system) if content is None else content) as source:
                size = source.seek(0, io.SEEK_END)
                source.seek(0)
                status, said = self._shell.run(
                    f'f={path}; t="$f.$$"; trap \'rm -f "$t"\' EXIT; trap "exit 1" HUP TERM PIPE; '
                    f'mkdir -p "${{f%/*}}" && cat >"$t" && [ $(wc -c <"$t") -eq {size} ] && '
                    'chmod 755 "$t" && mv "$t" "$f"',
                    source,
                )
            if status:
                is_full = any(words in said for words in ("No space", "quota", "too large", "size limit"))
                last = said.splitlines()[-1] if said else "it arrived incomplete."
                raise UserError(
                    f"{self._shell.url}: "
                    f"{name} ({size / 1e6:.1f} MB) cannot be written to {self._shell.folder}: "
                    f"{'the disk is full. ' * is_full}{last}",
                    "Free some space: that folder may be deleted. Or name another, as in ssh://user@board/data/htp.",
                )
            self.copied.append(name)

    def _check_runtime(self, start: str) -> str:
        status, said = self._shell.run(start)
        if status or "build=" not in said:
            raise self._explained(said)
        here, built = library.release_of(said.rpartition("build=")[2]), self._info["qnn_version"]
        if library.numbers(here)[:2] < library.numbers(built)[:2]:
            raise UserError(
                f"{self._shell.url}: the runtime is QNN {here}, "
                f"older than the {built} that compiled the binary.",
                f"Give `runtime` (--runtime) the libraries of {built} or later, or compile with QNN {here}.",
            )
        return here

    def _failure(self) -> UserError:
        self._close()
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace")
        self._errors.close()
        return self._explained(said) if _ENDED in said else self._shell.lost(said)

    def _explained(self, said: str) -> UserError:
        start, reasons, arch = self._shell.url, reasons_in(said.splitlines()), self._info["arch"].upper()
        if "failed: library" in said:
            return UserError(f"{start}: a QNN library does not load:\n{reasons}", GET_RUNTIME)
        if "skel" in said.lower() or "failed: deviceCreate" in said:
            return UserError(
                f"{start}: HTP does not start. "
                f"Its skeleton library libQnnHtp{arch}Skel.so may be missing:\n{reasons}",
                GET_RUNTIME,
            )
        return UserError(
            f"{start}: the binary does not run:\n{reasons}",
            f"It needs {self._info['soc']} with {self._info['vtcm_mb']} MB of VTCM free, and enough memory.",
        )


def _blob(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _digest(files: Iterable[Path]) -> str:
    return _sha256("".join(f"{file.name} {_sha256(file)}\n" for file in files).encode())[:16]


def _sha256(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else sha256_of(content)


@contextlib.contextmanager
def _opened(content: Path | bytes) -> Iterator[IO[bytes]]:
    with (
        content.open("rb", buffering=0)
        if isinstance(content, Path)
        else tempfile.TemporaryFile(buffering=0) as file
    ):
        if isinstance(content, bytes):
            file.write(content)
        yield file

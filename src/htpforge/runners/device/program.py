"""Cross-compiling run.c with Zig's C compiler."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from htpforge.errors import UserError

HERE = Path(__file__).parent
SOURCES = [HERE / name for name in ("run.c", "qnn_loader.h", "bionic.h")]
TARGETS = {
    "android": "aarch64-linux-android",
    "aarch64": "aarch64-linux-gnu.2.28",
    "x86_64": "x86_64-linux-gnu.2.28",
}


def require_compiler() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise UserError(
            "A device needs a cross-compiler, which is not installed.",
            "Run `pip install 'htpforge[device]'`.",
        )


def build(system: str) -> bytes:
    """The executable for one of TARGETS."""
    require_compiler()
    with tempfile.TemporaryDirectory() as scratch:

        def compile_(*words: str | Path) -> None:
            command = [sys.executable, "-m", "ziglang", "cc", "-target", TARGETS[system], "-O1", "-s", *words]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise UserError(
                    f"Zig cannot compile for {system}:\n{done.stderr[-2000:]}", "Reinstall ziglang."
                )

        flags = ["-ldl", "-lpthread"]
        if system == "android":
            names = re.findall(r"^extern [^(]*?(\w+)\(", SOURCES[2].read_text(encoding="utf-8"), re.MULTILINE)
            flags = ["-nostdlib", "-ffreestanding", "-fno-stack-protector", "-fPIC"]
            for library in ("libc", "libdl"):
                own = [name for name in names if name.startswith("dl") == (library == "libdl")]
                Path(scratch, "stub.c").write_text(
                    "".join(f"void {name}(void) {{}}\n" for name in own), "ascii"
                )
                compile_(
                    *flags[:4], "-shared", f"-Wl,-soname,{library}.so", "stub.c", "-o", f"stub_{library}.so"
                )
            flags += ["-DWITHOUT_LIBC_HEADERS", "-pie", "./stub_libc.so", "./stub_libdl.so"]
            flags += ["-Wl,--dynamic-linker=/system/bin/linker64", "-Wl,-z,max-page-size=16384"]
        compile_(SOURCES[0], "-o", "run", *flags)
        return Path(scratch, "run").read_bytes()

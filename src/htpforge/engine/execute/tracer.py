"""Follows a task's processes with ptrace, and stops them, by a seccomp filter, only where they use a path.

It needs no privilege, and sees static programs too. The tracer is a process of its own beside the fork
server, so it never waits for that one's imports. Run as a program, it says whether this machine allows it.
"""

import contextlib
import ctypes
import errno
import json
import os
import signal
import stat
import struct
import sys
from typing import Any

from htpforge.engine.execute.accesses import Accesses, Scope
from htpforge.engine.execute.python_hook.sitecustomize import LISTS_NEXT, LOOKED_FOR

SWITCH = "HTPFORGE_OBSERVE"

# x86-64's calls: what each does, and for each of its paths the arguments with the folder and the path.
_CWD = -1
_FIRST, _SECOND, _AT = (_CWD, 0), (_CWD, 1), (0, 1)
_CALLS: dict[int, tuple[Any, ...]] = {
    **dict.fromkeys((4, 6, 21, 80), ("look", _FIRST)),  # stat, lstat, access, chdir
    **dict.fromkeys((262, 269, 332, 439), ("look", _AT)),  # newfstatat, faccessat, statx, faccessat2
    2: ("open", _FIRST),
    257: ("open", _AT),
    437: ("openat2", _AT),
    89: ("read_link", _FIRST),
    267: ("read_link", _AT),
    59: ("run", _FIRST),
    322: ("run", _AT),
    **dict.fromkeys((78, 217), ("list",)),  # getdents
    **dict.fromkeys((83, 133), ("make", _FIRST)),  # mkdir, mknod
    **dict.fromkeys((258, 259), ("make", _AT)),
    88: ("make", _SECOND),  # symlink
    266: ("make", (1, 2)),
    **dict.fromkeys((84, 85, 87), ("remove", _FIRST)),  # rmdir, creat, unlink
    263: ("remove", _AT),
    **dict.fromkeys((76, 90, 92, 132, 235), ("amend", _FIRST)),  # truncate, chmod, chown, utime, utimes
    **dict.fromkeys((260, 268, 280, 452), ("amend", _AT)),
    82: ("rename", _FIRST, _SECOND),
    **dict.fromkeys((264, 316), ("rename", _AT, (2, 3))),
    86: ("link", _FIRST, _SECOND),
    265: ("link", _AT, (2, 3)),
    101: ("ptrace",),
}
_FLAGS_OF = {262: 3, 332: 2}  # With AT_EMPTY_PATH these are a plain fstat.
_SYS_IO_URING_SETUP = 425
_X86_64 = 0xC000003E
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_CONTINUE, _SEIZE, _LISTEN, _GET_SYSCALL_INFO = 7, 0x4206, 0x4208, 0x420E
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x80 | 0x100000  # Follow fork, vfork and clone; seccomp stops; die with us.
_EVENT_SECCOMP, _EVENT_STOP = 7, 128
_ALL_THREADS = 0x40000000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 22, 38, 0x59616D61
_NO_CHILD = b"\n"  # Follows every task, so that nobody waits for one that was killed before it gave its pid.
_CALL = struct.Struct("4xI16xQ6Q")

_libc = ctypes.CDLL(None)


def _filter() -> bytes:
    """Classic BPF. io_uring would open files unseen, so it is said to be missing, as it often is."""
    load, if_equal, if_set, answer = 0x20, 0x15, 0x45, 0x06
    trace, allow, missing = (
        (answer, 0, 0, code) for code in (0x7FF00000, 0x7FFF0000, 0x50000 | errno.ENOSYS)
    )
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, _X86_64), trace, (load, 0, 0, 0)]
    steps += [(if_equal, 0, 1, _SYS_IO_URING_SETUP), missing]
    for number, index in _FLAGS_OF.items():
        steps += [(if_equal, 0, 4, number), (load, 0, 0, 16 + 8 * index), (if_set, 0, 1, _AT_EMPTY_PATH)]
        steps += [allow, trace]
    steps += [(if_equal, len(_CALLS) - index, 0, number) for index, number in enumerate(_CALLS)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, allow, trace])


_FILTER = ctypes.create_string_buffer(_filter())
_PROGRAM = struct.pack("HP", len(_FILTER) // 8, ctypes.addressof(_FILTER))


def prctl(option: int, value: int, argument: bytes | None = None) -> bool:
    zero = ctypes.c_ulong(0)
    return sys.platform == "linux" and _libc.prctl(option, ctypes.c_ulong(value), argument, zero, zero) == 0


class _Trace:
    """One task, from its first process to the end of its last."""

    def __init__(self, scope: Scope) -> None:
        self.accesses = Accesses(scope)
        self.calls = 0
        self.missed = False  # Some of what it did could not be seen.
        self.hindered = False  # It did what a traced process cannot.
        self._importing: dict[int, int] = {}  # Threads that list for the importer -> their calls since.
        self._info, self._text = ctypes.create_string_buffer(88), ctypes.create_string_buffer(4096)
        self._here, self._there = (ctypes.c_size_t * 2)(ctypes.addressof(self._text)), (ctypes.c_size_t * 2)()

    def follow(self, first: int) -> None:
        """Whatever outlives the first process is killed."""
        alive, over = {first}, False
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, _ALL_THREADS)
                event, number, doomed = status >> 16, status >> 8 & 0xFF, [pid] * over
                if not os.WIFSTOPPED(status):
                    alive.discard(pid)
                    doomed = list(alive) if pid == first else []
                    over |= pid == first
                elif event == _EVENT_SECCOMP:
                    with contextlib.suppress(OSError):  # Then the call fails too.
                        self._on_call(pid)
                    _libc.ptrace(_CONTINUE, pid, None, None)
                else:
                    alive.add(pid)
                    paused = event == _EVENT_STOP and number != signal.SIGTRAP
                    _libc.ptrace(
                        _LISTEN if paused else _CONTINUE, pid, None, ctypes.c_long(0 if event else number)
                    )
                for other in doomed:
                    with contextlib.suppress(OSError):
                        os.kill(other, signal.SIGKILL)

    def _bytes(self, pid: int, address: int, size: int) -> bytes:
        self._there[0] = address
        self._here[1] = self._there[1] = size
        count = _libc.process_vm_readv(pid, self._here, 1, self._there, 1, None)
        self.missed |= count < 0 and address > 0 and os.path.exists(f"/proc/{pid}/exe")
        return self._text[:count] if count > 0 else b""  # type: ignore[return-value]

    def _path(self, pid: int, arguments: list[int], folder: int, index: int) -> str:
        text, ended, _ = self._bytes(pid, arguments[index], 256).partition(b"\0")
        if text and not ended:
            text = self._bytes(pid, arguments[index], 4096).partition(b"\0")[0]
        path = os.fsdecode(text)
        if not path or path[0] in ("/", LISTS_NEXT):
            return path
        descriptor = _AT_FDCWD if folder == _CWD else ctypes.c_int(arguments[folder]).value
        start = os.readlink(f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}")
        return f"{start}/{path}"

    def _on_call(self, pid: int) -> None:
        if _libc.ptrace(_GET_SYSCALL_INFO, pid, ctypes.c_long(88), self._info) < 0:
            return
        self.calls += 1
        architecture, number, *arguments = _CALL.unpack_from(self._info)
        if architecture != _X86_64:
            self.missed = True
            return
        action, *places = _CALLS.get(number, ("",))
        accesses = self.accesses
        if not places:
            self.hindered |= action == "ptrace"
            if action == "list" and pid not in self._importing:
                accesses.list_folder(os.readlink(f"/proc/{pid}/fd/{ctypes.c_int(arguments[0]).value}"))
            return
        path = self._path(pid, arguments, *places[0])
        if path == LISTS_NEXT:
            self._importing[pid] = 0
            return
        if pid in self._importing:
            self._importing[pid] += 1
            if self._importing[pid] > 1:
                del self._importing[pid]
        if not path.startswith("/") or (action != "run" and path.startswith(accesses.system)):
            return
        if action.startswith("open"):
            flags = arguments[places[0][1] + 1]
            self._open(
                path, flags if action == "open" else int.from_bytes(self._bytes(pid, flags, 8), "little")
            )
        elif LOOKED_FOR in path:
            accesses.look_for_module(*path.rsplit(LOOKED_FOR, 1))
        elif action in ("remove", "amend"):
            accesses.change(path, replaces=action == "remove", follow=action == "amend")
        elif action in ("rename", "link"):
            accesses.read(path)
            accesses.change(path, replaces=action == "rename", follow=False)
            accesses.change(self._path(pid, arguments, *places[1]), replaces=True, follow=False)
        elif action != "run":
            getattr(accesses, action)(path)
        elif self.calls > 2:  # After the probe, and the shell that runs a command.
            accesses.run(path)
            self.hindered |= bool(os.stat(path).st_mode & (stat.S_ISUID | stat.S_ISGID) and os.geteuid())

    def _open(self, path: str, flags: int) -> None:
        if flags & (os.O_PATH | os.O_DIRECTORY):
            self.accesses.look(path)
        elif flags & os.O_EXCL and flags & os.O_CREAT:
            self.accesses.make(path)
        elif flags & os.O_ACCMODE == os.O_RDONLY or not (flags & os.O_CREAT or os.path.exists(path)):
            self.accesses.read(path)
        else:
            if flags & os.O_RDWR and not flags & os.O_TRUNC:
                self.accesses.read(path)
            self.accesses.change(path, replaces=bool(flags & os.O_TRUNC))


class Tracer:
    """The fork server's handle on its tracer process."""

    def __init__(self) -> None:
        (orders, self._orders), (self._go, go), (reports, told) = os.pipe(), os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.closerange(0, 2)
                for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {2, orders, go, told}:
                    with contextlib.suppress(OSError):
                        os.close(descriptor)
                _serve(orders, go, told)
            finally:
                os._exit(0)
        for descriptor in (orders, go, told):
            os.close(descriptor)
        self._reports = os.fdopen(reports, "rb")

    @classmethod
    def start(cls) -> "Tracer | None":
        possible = sys.platform == "linux" and os.uname().machine == "x86_64"
        return cls() if possible and os.environ.get(SWITCH) != "off" else None

    def expect(self, scope: Scope) -> None:
        """A fork of this process is about to `join`."""
        order = json.dumps(scope).encode() + b"\n"
        while order:
            order = order[os.write(self._orders, order) :]

    def join(self) -> None:
        """In that fork: from here on it is followed."""
        prctl(_PR_SET_PTRACER, self.pid)
        os.write(self._orders, b"%d\n" % os.getpid())
        if os.read(self._go, 1) == b"1" and (
            prctl(_PR_SET_SECCOMP, 2, _PROGRAM)
            or (prctl(_PR_SET_NO_NEW_PRIVS, 1) and prctl(_PR_SET_SECCOMP, 2, _PROGRAM))
        ):
            os.access("", os.F_OK)  # The probe: a call that must be seen.
        for descriptor in (self._orders, self._go, self._reports.fileno()):
            os.close(descriptor)

    def report(self) -> dict[str, Any]:
        """Once the child has ended. It is empty if that could not be followed."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._orders, _NO_CHILD)
        return json.loads(self._reports.readline() or "{}")

    def close(self) -> None:
        for descriptor in (self._orders, self._go):
            os.close(descriptor)
        self._reports.close()


def _serve(orders: int, go: int, told: int) -> None:
    with open(orders, "rb") as lines, open(told, "w", encoding="ascii") as reports:
        for line in filter(_NO_CHILD.__ne__, lines):
            if (told_pid := lines.readline()) == _NO_CHILD:
                return
            trace, first = _Trace(json.loads(line)), int(told_pid)
            os.write(go, b"%d" % (_libc.ptrace(_SEIZE, first, None, ctypes.c_long(_OPTIONS)) == 0))
            trace.follow(first)
            seen = {**trace.accesses.report(), "missed": trace.missed, "hindered": trace.hindered}
            print(json.dumps(seen if trace.calls else {}), file=reports, flush=True)


if __name__ == "__main__":
    if tracer := Tracer.start():
        tracer.expect({"root": "/", "declared": [], "ignored": [], "search": None, "command": ""})
        if (probe := os.fork()) == 0:
            tracer.join()
            os._exit(0)
        os.waitpid(probe, 0)
        sys.exit(not tracer.report())
    sys.exit(1)

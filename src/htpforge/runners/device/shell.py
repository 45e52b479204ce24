"""A device's shell, by ssh or adb. Planning imports this, so it loads no library."""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from typing import IO

from htpforge.errors import UserError

_SSH = re.compile(
    r"ssh://(?:([^/\s-][^/\s]*)@)?([^-/\s:@\[][^/\s:@]*|\[[0-9A-Fa-f:.%\w]+\])(?::(\d{1,5}))?(/.*)?"
)
_ADB = re.compile(r"adb://([^/\0]+)(/.*)?")
# No prompt can be answered, and a silent peer is given up after a minute. The rest is ssh's own
# configuration.
_SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]
_DONE = "htpforge-status="


@dataclass(frozen=True)
class Shell:
    url: str
    command: tuple[str, ...]  # It takes one more word: the line for the remote shell.
    folder: str  # where files go, as a word for that shell

    @classmethod
    def of(cls, url: str) -> "Shell":
        if found := _SSH.fullmatch(url):
            user, host, port, path = found.groups()
            if ":" in (user or ""):
                raise UserError("A device's address may hold no password.", "Give ssh a key, and remove it.")
            named = ["-l", user] * bool(user) + ["-p", port] * bool(port)
            command, usual = ("ssh", *_SSH_OPTIONS, *named, "--", host.strip("[]")), '"$HOME"/.cache/htpforge'
        elif found := _ADB.fullmatch(url):
            command, path, usual = (
                ("adb", "-s", found[1], "shell", "-T"),
                found[2],
                "/data/local/tmp/htpforge",
            )
        else:
            raise UserError(
                f"{url!r} is no device's address.",
                "Write ssh://user@board or adb://SERIAL. A path after it says where the files go.",
            )
        if re.search("[:;]", path or ""):
            raise UserError(f"{url}: a library path cannot hold `:` or `;`.", "Name another folder.")
        return cls(url, command, shlex.quote(path) if path and path != "/" else usual)

    def start(self, script: str, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        return subprocess.Popen(self._words(script), stdin=pipe, stdout=pipe, stderr=errors)

    def run(self, script: str, given: IO[bytes] | None = None) -> tuple[int, str]:
        """Its status, and all that it printed.

        The status comes from the script, so a lost one is told apart.
        """
        words = self._words(f"({script}) 2>&1; s=$?; echo; echo {_DONE}$s")
        done = subprocess.run(words, stdin=given or subprocess.DEVNULL, capture_output=True, check=False)
        output, found, status = done.stdout.decode(errors="replace").rpartition(_DONE)
        if not found or not status.strip().isdecimal():
            raise self.lost(done.stderr.decode(errors="replace"))
        return int(status), output.strip()

    def lost(self, said: str) -> UserError:
        fix = {
            "ssh": (
                "Check the cable or the network, and that `ssh` reaches it with a key and a known host key."
            ),
            "adb": (
                "Check the cable, and that `adb devices` lists it as `device`. Android 7 or later is needed."
            ),
        }
        last = "".join(f"\n  {line}" for line in said.strip().splitlines()[-4:])
        return UserError(f"{self.url}: the connection failed or was lost.{last}", fix[self.command[0]])

    def _words(self, script: str) -> list[str]:
        if not shutil.which(self.command[0]):
            package = {"ssh": "OpenSSH's client", "adb": "Android's platform tools"}[self.command[0]]
            raise UserError(
                f"{self.url} needs `{self.command[0]}`, which is not on PATH.", f"Install {package}."
            )
        return [*self.command, f"exec sh -c {shlex.quote(script)}"]

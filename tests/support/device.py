"""This machine as a device: behind a real OpenSSH server on loopback, or behind a stand-in for adb's
server."""

import contextlib
import getpass
import os
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
from pathlib import Path

from support import require
from support.repo import wait_for


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def ssh_server(folder):
    """The host `board`, for the `ssh` in folder/client.

    Its shell looks for commands in folder/board first.
    """
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    require(sshd and shutil.which("ssh"), "install openssh-server")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    for name in ("client", "board"):
        (folder / name).mkdir()
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # As root, sshd does not start without it.
    port = _free_port()
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile none\nStrictModes no\nSetEnv PATH={folder}/board:/usr/bin:/bin\n"
    )
    (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host board\nHostKeyAlias board\nHost *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
    )
    script(folder / "client/ssh", f'exec {shutil.which("ssh")} -F {folder}/config "$@"')
    log = folder / "log"
    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        try:
            wait_for(lambda: server.poll() is not None or (log.exists() and "listening" in log.read_text()))
            assert server.poll() is None, log.read_text()
            yield
        finally:
            server.terminate()


class _Adb(socketserver.StreamRequestHandler):
    """The requests that `adb -s SERIAL shell -T` makes, and version 2 of its shell protocol."""

    rbufsize = 0

    def take(self, size):
        return self.request.recv(size, socket.MSG_WAITALL) if size else b""

    def handle(self):
        while size := self.take(4):
            request = self.take(int(size, 16)).decode()
            if request == "host:version":
                return self.request.sendall(b"OKAY00040029")
            if request.startswith("shell"):
                return self.shell(request.partition(":")[2])
            if self.server.serial not in request:
                return self.request.sendall(b"FAIL0010device not found")
            if request.endswith("features"):
                return self.request.sendall(b"OKAY0008shell_v2")
            self.request.sendall(b"OKAY" + bytes(8 * ("tport:" in request)))
        return None

    def shell(self, command):
        self.request.sendall(b"OKAY")
        pipe, lock = subprocess.PIPE, threading.Lock()

        def send(kind, data):
            with lock, contextlib.suppress(OSError):
                self.request.sendall(struct.pack("<BI", kind, len(data)) + data)

        def forward(kind, stream):
            while data := stream.read1(4000):
                send(kind, data)

        def feed(stream):
            with contextlib.suppress(OSError, ValueError), stream:
                while len(head := self.take(5)) == 5 and head[0] != 4:
                    data = self.take(struct.unpack("<I", head[1:])[0])
                    stream.write(data * (head[0] == 0))
                    stream.flush()

        with subprocess.Popen(["sh", "-c", command], stdin=pipe, stdout=pipe, stderr=pipe) as process:
            threading.Thread(target=feed, args=[process.stdin], daemon=True).start()
            (errors := threading.Thread(target=forward, args=[2, process.stderr])).start()
            forward(1, process.stdout)
            errors.join()
            send(3, bytes([process.wait() & 255]))


@contextlib.contextmanager
def adb_server(serial):
    """Gives the value of ADB_SERVER_SOCKET that leads the real client to it."""
    require(shutil.which("adb"), "install adb")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Adb) as server:
        server.serial, server.daemon_threads = serial, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"tcp:127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()

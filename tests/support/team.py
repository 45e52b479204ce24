"""Real servers on loopback: SeaweedFS for S3, a relay that can cut it, and a Dask scheduler with workers."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

from support.repo import BIN, wait_for

HOST = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key-1f3a"

# Loaded by every Python process under test. It stops and records any attempt to reach another address.
_FENCE = """\
import sys

def fence(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", "::1", "localhost"):
        with open({record!r}, "a") as record:
            print(event, host, sys.argv, file=record)
        raise OSError("the tests allow only loopback")

sys.addaudithook(fence)
"""


def fenced_environment(folder):
    """Variables for processes that have no cloud settings of the user's, and that cannot leave loopback."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(_FENCE.format(record=str(folder / "strays")))
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "FSSPEC_CONFIG_DIR": str(folder),
        "no_proxy": HOST,
        "NO_PROXY": HOST,
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


class Server:
    """A process in its own group, with its own folder and log."""

    def __init__(self, command, folder, env):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wait_until(self, condition):
        wait_for(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.log()

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class S3(Server):
    def __init__(self, folder):
        import s3fs

        folder.mkdir(parents=True)
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        options = ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "dir": ".",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        super().__init__(["weed", "server", *(f"-{k}={v}" for k, v in options.items())], folder, {})
        parts = ("master", "volume", "filer", "s3")
        self._sockets = [Path(f"/tmp/seaweedfs-{p}-grpc-{ports[f'{p}.port.grpc']}.sock") for p in parts]
        self.port = ports["s3.port"]
        self.endpoint = f"http://{HOST}:{self.port}"
        self.fs = s3fs.S3FileSystem(
            key=ACCESS_KEY,
            secret=SECRET_KEY,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )

    def kill(self):
        super().kill()
        for path in self._sockets:
            path.unlink(missing_ok=True)

    def is_ready(self):
        try:
            socket.create_connection((HOST, self.port)).close()
            self.fs.makedirs("team", exist_ok=True)
            self.fs.pipe_file("team/ready", b"ready")
        except Exception:
            return False
        return True


class Relay:
    """Passes connections on to a port. Once `limit` bytes have gone up, it drops them all for good."""

    def __init__(self, port, limit):
        self.limit = limit
        self.was_cut = False
        self._target = port
        self._listener = socket.create_server((HOST, 0))
        self._sockets = [self._listener]
        self.endpoint = f"http://{HOST}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection((HOST, self._target))
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target, upwards):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                self.limit -= len(data) * upwards
                if self.limit < 0:
                    self.was_cut = True
                    self.close()
                    return
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()


class Cluster:
    """`dask scheduler`, and `dask worker`s that each have a folder of their own."""

    def __init__(self, folder, env, protocol="tcp"):
        self.folder, self.env, self.workers = folder, env, {}
        self._where = ["--host", HOST, "--protocol", protocol, "--no-dashboard"]
        self._where += ["--dashboard-address", f"{HOST}:0"]
        found = folder / "scheduler" / "address.json"
        command = [BIN / "dask", "scheduler", *self._where, "--port", "0", "--scheduler-file", found]
        self.scheduler = Server(command, found.parent, env | {"TMPDIR": str(found.parent)})
        self.scheduler.wait_until(lambda: found.exists() and found.read_text().endswith("}"))
        self.address = json.loads(found.read_text())["address"]

    def add(self, *names, nanny=False, **env):
        """Stages find the name of their worker in $WORKER."""
        for name in names:
            command = [BIN / "dask", "worker", self.address, *self._where, "--name", name, "--nthreads", "1"]
            command += ["--nanny" if nanny else "--no-nanny", "--local-directory", self.folder / name]
            self.workers[name] = Server(command, self.folder / name, self.env | {"WORKER": name} | env)
        for worker in (self.workers[name] for name in names):
            worker.wait_until(lambda worker=worker: "Registered to" in worker.log())

    def close(self):
        for server in (*self.workers.values(), self.scheduler):
            server.kill()


def stored(folder, kind):
    """The blobs or the records of a cache in a folder."""
    return sorted(path for path in Path(folder, kind).glob("*/*"))

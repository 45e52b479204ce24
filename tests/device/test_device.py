"""The device is this machine's emulator. See support/device.py."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from htpforge import UserError
from htpforge.runners.device import program
from htpforge.runners.device.identity import Identity
from htpforge.runners.device.runner import Device
from htpforge.runners.device.shell import Shell
from htpforge.runners.golden import made_up
from htpforge.runners.whole import as_stored
from support import require
from support.device import adb_server, script
from support.release import htpforge
from support.repo import wait_for

ODD = "it's $(touch made) `touch made` & a földer"


def running_from(folder):
    def is_there(link):
        try:
            return link.resolve().is_relative_to(folder)
        except OSError:
            return False

    return [link.parent.name for link in Path("/proc").glob("[0-9]*/exe") if is_there(link)]


def described(released, **changes):
    info = released.json("compile/SM8650/context.json") | changes
    return released.artifact("compile/SM8650/context.bin"), info | {
        "graphs": list(map(as_stored, info["graphs"]))
    }


@pytest.mark.slow
def test_ssh_gives_the_emulators_bytes_and_no_latency_and_copies_only_once(packed, board, tmp_path, capsys):
    script(board / "getprop", '[ "$1" = ro.soc.model ] && echo SM8550')
    words = ["device-test", packed, "--device", f"ssh://board{tmp_path}/{ODD}"]
    said = htpforge(capsys, *words)
    assert "identical, identical, identical" in said and "on an emulator" in said and " ms" not in said
    assert "SM8550/context.bin" in said and "SM8650" not in said
    assert "copied nothing" in htpforge(capsys, *words)
    assert list((tmp_path / ODD).glob("*.bin")) and not running_from(tmp_path)


@pytest.mark.slow
def test_adb_does_the_same_with_the_real_client(packed, zig, tmp_path, monkeypatch, capsys):
    with adb_server("a b;$c") as address:
        monkeypatch.setenv("ADB_SERVER_SOCKET", address)
        said = htpforge(capsys, "device-test", packed, "--device", f"adb://a b;$c{tmp_path}/{ODD}")
        assert said.count("identical, identical, identical") == 2
        assert "adb devices" in htpforge(capsys, "device-test", packed, "--device", "adb://x", fails=True)


@pytest.mark.slow
def test_verify_and_profile_run_there_and_another_device_runs_them_again(released, board, tmp_path):
    repo, option = released.copy(tmp_path / "repo"), f"with: {{device: 'ssh://board{tmp_path}/there'}},"
    for stage in ("verify", "profile"):
        repo.edit(f"uses: {stage},", f"uses: {stage}, {option}")
    assert "no latency was measured" in repo.doit()
    here, there = (each.json("verify/SM8650/accuracy.json") for each in (released, repo))
    assert there["ran_on"] == "emulator" and there["graphs"] == here["graphs"]
    assert list(repo.json("profile/SM8650/timing.json")["graphs"].values()) == [None]
    assert b"timing" not in repo.artifact("release/tiny.tar.gz").read_bytes()
    assert "ran" not in repo.build().values()
    script(board / "getprop", '[ "$1" = ro.serialno ] && echo another')
    assert repo.build("verify:SM8650")["verify:SM8650"] == "ran"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "text", "said"),
    [
        ("getprop", '[ "$1" = ro.soc.model ] && echo SM8750', "Add SM8750 to the pipeline's `soc`"),
        ("uname", "echo armv7l", "where HTP cannot run"),
        ("cat", "[ $# = 0 ] && exec /bin/cat >/dev/full", "the disk is full"),
    ],
)
def test_a_device_that_will_not_do_gets_the_fix(packed, board, tmp_path, capsys, command, text, said):
    script(board / command, text)
    url = f"ssh://board{tmp_path}/there"
    assert said in htpforge(capsys, "device-test", packed, "--device", url, fails=True)
    assert not list(tmp_path.glob("there/*"))


@pytest.mark.slow
def test_an_unknown_host_key_is_refused_as_ssh_would(packed, board, capsys):
    said = htpforge(capsys, "device-test", packed, "--device", "ssh://stranger", fails=True)
    assert "Host key verification failed" in said


@pytest.mark.slow
def test_a_missing_skeleton_is_named_before_anything_is_copied(packed, board, tmp_path, capsys):
    script(board / "uname", "echo aarch64")
    for name in ("libQnnHtp.so", "libQnnSystem.so", "libQnnHtpV75Stub.so"):
        (tmp_path / name).write_bytes(bytes(18) + b"\xb7\0")
    words = ["--device", f"ssh://board{tmp_path}/there", "--runtime", tmp_path, "--soc", "SM8650"]
    assert "no libQnnHtpV75Skel.so" in htpforge(capsys, "device-test", packed, *words, fails=True)
    assert not (tmp_path / "there").exists()


@pytest.mark.slow
def test_an_old_runtime_and_a_lost_connection_are_told_and_leave_nothing_running(released, board, tmp_path):
    url = f"ssh://board{tmp_path}/there"
    with pytest.raises(UserError, match=r"older than the 9\.1\.0"):
        Device(*described(released, qnn_version="9.1.0"), url)
    binary, info = described(released)
    with Device(binary, info, url) as device:
        assert running_from(tmp_path)
        device._process.kill()
        with pytest.raises(UserError, match="connection failed or was lost"):
            list(device.run(info["graphs"][0]["name"], [made_up(info["graphs"][0])]))
    wait_for(lambda: not running_from(tmp_path))


@pytest.mark.slow
def test_the_program_times_each_run(released, board, tmp_path):
    binary, info = described(released)
    with Device(binary, info, f"ssh://board{tmp_path}/there") as device:
        device.identity = Identity("aarch64", "", "")
        times = device.milliseconds(info["graphs"][0]["name"], made_up(info["graphs"][0]))
    assert 0 < times["median_ms"] <= times["p90_ms"] and json.dumps(times)


@pytest.mark.slow
def test_the_arm_programs_compile_and_the_linux_one_runs_until_it_misses_a_library(zig, tmp_path):
    android = program.build("android")
    assert android[18] == 183 and b"/system/bin/linker64" in android and b"GLIBC" not in android
    require(shutil.which("qemu-aarch64"), "install qemu-user and libc6-arm64-cross")
    (tmp_path / "run").write_bytes(program.build("aarch64"))
    (tmp_path / "run").chmod(0o755)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "failed: library" in done.stderr and "libQnnHtp.so" in done.stderr


@pytest.mark.parametrize(
    "url",
    [
        "board",
        "http://board",
        "ssh://-oProxyCommand=x",
        "ssh://-l@board",
        "ssh://a:secret@b",
        "adb://",
        "adb://a/b;c",
    ],
)
def test_what_is_no_address_is_refused(url):
    with pytest.raises(UserError) as error:
        Shell.of(url)
    assert "secret" not in error.value.message

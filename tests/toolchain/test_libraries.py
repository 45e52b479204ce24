"""Finding the libraries, pinning their version, and the C layouts across releases."""

import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from htpforge import OptionError, UserError
from htpforge.qnn.compile.target import check_target
from htpforge.qnn.sdk import capi
from htpforge.qnn.sdk.library import REQUIRED, WHEEL, WHEEL_OF_RELEASE, find_libraries, library_tools, numbers
from htpforge.qnn.sdk.process import Worker
from htpforge.runners.emulator import Emulator
from support import require
from support.models import run_once
from support.toolchain import compile_files, conv_graph, feed_for, mixed_graph


def test_a_host_without_the_wheel_is_told_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert check_target({"soc": "SM8650", "qnn_version": "2.51"}, [])  # Earlier stages can still run there.
    with pytest.raises(UserError, match="not installed.\nRun `pip install onnxruntime-qnn`"):
        compile_files(tmp_path, conv_graph()[0])


def test_a_host_of_another_architecture_is_told_so(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(UserError, match="need Linux on x86-64; this host is linux on aarch64"):
        find_libraries()


def test_an_sdk_folder_without_libraries_is_refused_at_its_option(tmp_path):
    with pytest.raises(OptionError, match="holds no libQnnHtp.so") as raised:
        check_target({"soc": "SM8650", "sdk": str(tmp_path)}, [])
    assert raised.value.option == "sdk"


def test_libraries_that_do_not_load_are_named(tmp_path):
    for name in REQUIRED:
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="do not load: .*libQnnHtp.so"):
        check_target({"soc": "SM8650", "sdk": str(tmp_path)}, [])


def test_an_sdk_is_used_and_its_libraries_join_the_key(tmp_path):
    (tmp_path / "sdk/lib").mkdir(parents=True)
    (tmp_path / "sdk/lib/x86_64-linux-clang").symlink_to(find_libraries())
    assert library_tools(tmp_path / "sdk")["libQnnHtp.so"].is_relative_to(tmp_path)
    info = compile_files(tmp_path, conv_graph()[0], sdk=str(tmp_path / "sdk"))
    assert str(tmp_path) not in str(info)


def test_a_pin_takes_its_own_release_and_refuses_others():
    with Worker() as worker:
        major, minor, _ = numbers(worker.release())
    assert check_target({"soc": "SM8650", "qnn_version": f"{major}.{minor}"}, [])
    with pytest.raises(
        OptionError, match=f"asks for QNN 2.40, but the installed {WHEEL} has {major}.{minor}"
    ):
        check_target({"soc": "SM8650", "qnn_version": "2.40"}, [])


@pytest.mark.parametrize("core", [(2, 27), (2, 41), (3, 0)])
def test_a_library_with_an_unknown_layout_is_refused_before_any_call(tmp_path, core):
    require(shutil.which("g++"), "g++ is not installed")
    source = f"""
    struct {{ unsigned backend; const char* name; unsigned version[6]; void* table[49]; }}
        provider = {{{capi.HTP_BACKEND}, "", {{{core[0]}, {core[1]}}}}};
    void* providers[] = {{&provider}};
    extern "C" int QnnInterface_getProviders(void*** list, unsigned* count) {{
        *list = providers; *count = 1; return 0;
    }}
    """
    command = ["g++", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libQnnHtp.so"]
    subprocess.run(command, input=source.encode(), check=True)
    (tmp_path / "libQnnSystem.so").touch()
    with pytest.raises(UserError, match=f"Unknown QNN layout: .* has core API {core[0]}.{core[1]}"):
        check_target({"soc": "SM8650", "sdk": str(tmp_path)}, [])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "wheel"), WHEEL_OF_RELEASE.items(), ids=WHEEL_OF_RELEASE.values())
def test_the_layouts_hold_on_each_wheel(tmp_path, release, wheel):
    sdk = None
    if importlib.metadata.version(WHEEL) != wheel:
        sdk = tmp_path / "wheel"
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            sdk,
            f"{WHEEL}=={wheel}",
        ]
        require(subprocess.run(pip, check=False).returncode == 0, f"pip cannot fetch {WHEEL} {wheel}")
    options = {"qnn_version": "{}.{}".format(*release), **({"sdk": str(sdk)} if sdk else {})}
    convolution, function = conv_graph()
    feed = feed_for(convolution)
    for graph, given, expected in [(convolution, feed, {"y": function(feed["x"])}), mixed_graph()]:
        info = compile_files(tmp_path, graph, soc="SM8550", vtcm_mb=2, optimization=2, **options)
        assert numbers(info["qnn_version"])[:2] == release
        assert (info["soc_id"], info["arch"], info["vtcm_mb"], info["optimization"]) == (43, "v73", 2, 2)
        for runtime in {sdk, None}:  # Its own libraries, and the installed ones, which are no older.
            with Emulator(tmp_path / "context.bin", info, sdk=runtime) as emulator:
                for name, value in run_once(emulator, given).items():
                    np.testing.assert_allclose(value, expected[name], atol=0.02)
    if sdk:
        newer = compile_files(tmp_path, convolution)
        with pytest.raises(UserError, match="loads only on a runtime at least as new"):
            Emulator(tmp_path / "context.bin", newer, sdk=sdk)
        shutil.rmtree(sdk)

"""Cold builds under different circumstances give the same archive."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from support import REPO, require
from support.release import htpforge
from support.repo import LOADER, Repo, environment, new_repo

BUNDLE = "artifacts/release/text-rotation.tar.gz"
# What a stage of the user's own can see of its circumstances, to show that they do differ.
WITNESS = """\
  witness:
    outputs: {seen: seen.txt}
    run: (pwd; id -u; date +%Y) > ${outputs.seen}
"""


def write_example(folder, *, backwards):
    """The bundled example for two chips. The order of creation changes the order of a folder's listing."""
    files = sorted((REPO / "examples" / "rotation").glob("[ms]*/*"), reverse=backwards)
    for file in [REPO / "pipeline.yaml", *files]:
        (folder / file.relative_to(REPO)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(REPO))
    (folder / "pyproject.toml").write_text(LOADER)
    Repo(folder).edit("stages:\n", f"matrix: {{soc: [SM8650, SM8350]}}\nstages:\n{WITNESS}")
    Repo(folder).edit("{soc: SM8650}", '{soc: "${matrix.soc}"}')
    return folder


def as_another_user():
    """User 4242, who can still read this Python's files: in a user namespace, or else by root's grace."""
    ways = [
        "unshare --user --map-user=4242 --map-group=4242",
        "setpriv --reuid=4242 --regid=4242 --clear-groups "
        "--inh-caps=+dac_override --ambient-caps=+dac_override",
    ]
    working = [
        way for way in ways if subprocess.run(f"{way} true", shell=True, capture_output=True).returncode == 0
    ]
    require(working, "allow user namespaces, for `unshare --user`")
    return working[0].split()


def turkish_locale(folder):
    """Decimal commas, a dotless i and an 8-bit encoding."""
    folder.mkdir()
    command = ["localedef", "-i", "tr_TR", "-f", "ISO-8859-9", folder / "tr_TR"]
    made = shutil.which("localedef") and subprocess.run(command, capture_output=True).returncode == 0
    require(made, "install locales")
    return {"LOCPATH": str(folder), "LC_ALL": "tr_TR", "LANG": "tr_TR"}


@pytest.mark.slow
def test_folder_user_umask_locale_time_hash_seed_cores_and_jobs_change_no_byte(tmp_path):
    require(shutil.which("faketime"), "install faketime")
    first = write_example(tmp_path / "a", backwards=False)
    second = write_example(tmp_path / "somewhere" / "much deeper", backwards=True)
    Repo(first).doit("-n", "2", env={"PYTHONHASHSEED": "1", "TZ": "UTC", "LC_ALL": "C.UTF-8"})

    variables = {
        "PYTHONHASHSEED": "2",
        "TZ": "Pacific/Kiritimati",
        "NO_FAKE_STAT": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    variables |= {
        "USER": "other",
        "LOGNAME": "other",
        "HOME": str(tmp_path),
        **turkish_locale(tmp_path / "locale"),
    }
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = [*as_another_user(), *one_core, "faketime", "-f", "+800d", sys.executable, "-m", "doit"]
    done = subprocess.run(command, cwd=second, env=environment(**variables), umask=0o077, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode("latin-1")

    seen = [(repo / "artifacts/witness/seen.txt").read_text().splitlines() for repo in (first, second)]
    assert all(a != b for a, b in zip(*seen, strict=True)), seen
    assert (second / BUNDLE).stat().st_mode & 0o077 == 0
    locks = [json.loads((repo / "pipeline.lock").read_bytes())["tasks"] for repo in (first, second)]
    assert [name for name in locks[0] if locks[0][name] != locks[1][name]] == ["witness"]
    assert (first / BUNDLE).read_bytes() == (second / BUNDLE).read_bytes()


@pytest.mark.slow
def test_a_bundle_is_made_again_from_its_repo_alone(repo, bundle, capfd):
    Path("pipeline.lock").unlink()
    said = htpforge(capfd, "reproduce", bundle, "-n", "2")
    assert "13 ran" in said
    assert "Reproduced" in said
    assert "These differ" not in said
    said = htpforge(capfd, "reproduce", bundle, "precision=w8a16", fails=True)
    assert "is calibrate:8:" in said
    assert "calibrate:8: option precision: w8a8 -> w8a16" in said


def test_stages_use_the_same_blas_kernels_on_every_cpu_with_avx2(tmp_path):
    stage = "  look: {outputs: {out: out.txt}, run: 'echo $OPENBLAS_CORETYPE > ${outputs.out}'}\n"
    new_repo(tmp_path, f"version: 1\nstages:\n{stage}").doit(env={"OPENBLAS_CORETYPE": "SkylakeX"})
    expected = "Haswell" if __cpu_features__["AVX2"] else "SkylakeX"
    assert (tmp_path / "artifacts/look/out.txt").read_text().strip() == expected

import shutil

import pytest

from support.release import write_tiny_repo
from support.repo import Repo


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A repo that has released two real binaries of two graphs each. Only to be read."""
    repo = write_tiny_repo(tmp_path_factory.mktemp("built"))
    Repo(repo).doit()
    return repo


@pytest.fixture(scope="session")
def bundle(built):
    return built / "artifacts" / "release" / "tiny.tar.gz"


@pytest.fixture
def repo(built, tmp_path, monkeypatch):
    """A copy of the built repo, as the current folder."""
    copy = shutil.copytree(built, tmp_path / "repo")
    monkeypatch.chdir(copy)
    return copy

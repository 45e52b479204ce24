import sys

import pytest

from htpforge import UserError
from htpforge.pipeline.planner import make_plan
from support.repo import new_repo, pipeline_text


@pytest.fixture
def repo(tmp_path):
    return new_repo(tmp_path / "repo")


@pytest.fixture
def plan(repo, monkeypatch):
    """Plans a pipeline in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(stages, top="", **overrides):
        data = stages if isinstance(stages, bytes) else pipeline_text(stages, top).encode()
        return make_plan(repo.root, data, overrides)

    return make


@pytest.fixture
def refusal(plan):
    """The text with which a pipeline is refused."""

    def refuse(*arguments, **overrides):
        with pytest.raises(UserError) as caught:
            plan(*arguments, **overrides)
        return str(caught.value)

    return refuse

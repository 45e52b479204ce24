"""Helpers that several test folders share."""

import os
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]


def require(available, reason):
    """Skip a test whose outside data or tool is missing. In CI, fail it."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)

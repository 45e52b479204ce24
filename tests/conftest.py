import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import htpforge  # noqa: F401  (turns ONNX Runtime's telemetry off before any test loads it)
from support import require

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for variable in ("HTPFORGE_CACHE_DIR", "HTPFORGE_REMOTE_CACHE", "HTPFORGE_SCHEDULER"):
    os.environ.pop(variable, None)


@pytest.fixture(scope="session")
def test_data():
    """The folder of real models and images, which are other people's and not in this repository."""
    folder = os.environ.get("HTPFORGE_TEST_DATA", "")
    found = bool(folder) and Path(folder, "models").is_dir()
    require(found, "set HTPFORGE_TEST_DATA to the folder of real models (see docs/development.md)")
    return Path(folder).resolve()

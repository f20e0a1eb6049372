import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def shared():
    """Reference values and real datasets, which may not be redistributed with the project."""
    if not (SHARED / "reference").is_dir():
        give_up = pytest.fail if os.environ.get("REQUIRE_SHARED") else pytest.skip
        give_up("needs the reference values and datasets in ../shared")
    return SHARED

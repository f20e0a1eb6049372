from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """Reference values and real datasets, which may not be redistributed with the project."""
    if not (SHARED / "reference").is_dir():
        pytest.skip("needs the reference values and datasets in ../shared")
    return SHARED

import os
import shutil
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


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if not os.environ.get("REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if path is None:
            pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def scene_captioner(tmp_path_factory):
    """The folder of a tiny model that has learned to caption the demo's scenes."""
    from tests.tiny import captioned, tiny, trainer_for

    folder = tmp_path_factory.mktemp("captioner")
    options = {"max_steps": 400, "learning_rate": 2e-3, "per_device_train_batch_size": 16, "augment": False}
    trainer = trainer_for(
        folder, captioned(400, seed=9), start=tiny(width=64), loss_weights="lm=1", **options
    )
    trainer.train()
    trainer.save_model()
    return folder

import pytest

from hf_multiloss.experiment.demo.scenes import write_scenes
from tests.tiny import tiny


@pytest.fixture
def flags(tmp_path):
    """A run on a folder that has no validation split."""
    write_scenes(tmp_path / "photos", {"train": 20, "test": 3})
    for part in tiny():
        part.save_pretrained(tmp_path / "start")
    folders = {"dataset_name": "photos", "model_name_or_path": "start", "output_dir": "out"}
    return [*(f"--{flag}={tmp_path / name}" for flag, name in folders.items()), "--max_steps=2", "--use_cpu"]

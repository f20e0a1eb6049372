"""A stand-in Hub with base models, and data."""

import threading

import pytest

from hf_multiloss.experiment.demo.scenes import write_scenes
from tests.publishing.stand_in_hub import StandInHub
from tests.tiny import records, shaken, tiny, tiny_dual


@pytest.fixture(scope="module")
def hub():
    with StandInHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def home(hub, tmp_path_factory):
    """Data, and base models on the Hub."""
    folder = tmp_path_factory.mktemp("home")
    write_scenes(folder / "photos", {"train": 8, "validation": 3})
    write_scenes(folder / "questions", {"train": 8, "validation": 3}, questions=True)
    records(1)[0]["image"].save(folder / "photo.jpg")
    for name, (model, processor) in {"blip": tiny(), "dual": tiny_dual()}.items():
        for part in (shaken(model, 0.2), processor):
            part.save_pretrained(folder / name)
        hub.files[f"lab/{name}"] = {file.name: file.read_bytes() for file in (folder / name).iterdir()}
        hub.licences[f"lab/{name}"] = "bsd-3-clause"
    return folder

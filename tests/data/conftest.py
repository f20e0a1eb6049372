import pytest

from tests.data.reading import as_bytes


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def make(tmp_path):
    """Writes a dataset folder. Images are empty files, since loading decodes none."""

    def write(files, images="a.jpg b.jpg", folder="data"):
        root = tmp_path / folder
        names = images.split() if isinstance(images, str) else images
        for name, content in {**dict.fromkeys(names, b""), **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(as_bytes(content))
        return root

    return write

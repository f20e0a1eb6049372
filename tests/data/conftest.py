import json

import pytest


@pytest.fixture
def make(tmp_path):
    """Writes a dataset folder. Images are empty files, since loading decodes none."""

    def write(files, images="a.jpg b.jpg", folder="data"):
        root = tmp_path / folder
        names = images.split() if isinstance(images, str) else images
        for name, content in {**dict.fromkeys(names, b""), **files}.items():
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return root

    return write

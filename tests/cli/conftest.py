import pytest

from hf_multiloss import ContrastiveLoss, LanguageModelingLoss, MatchingLoss
from tests.tiny import records, shaken, tiny


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """The folders of two models with all parts, whose outputs vary with the image."""
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        model, processor = tiny(seed)
        model.set_losses({"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(), "itm": MatchingLoss()})
        model.generation_config.max_new_tokens = 5
        for part in (shaken(model, 0.3), processor):
            part.save_pretrained(folder)
    return folders


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name, record in zip("abc", records(3), strict=True):
        record["image"].save(folder / f"{name}.png")
    return folder

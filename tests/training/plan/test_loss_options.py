import json

import pytest
from safetensors.torch import load_file

from hf_multiloss import InputError
from hf_multiloss.experiment.demo.scenes import write_scenes
from hf_multiloss.experiment.flags import parse_flags
from hf_multiloss.training.plan.losses import choose_losses
from recipes import caption
from tests.tiny import tiny

MY_LOSS = """
import torch
from hf_multiloss import Loss

class Margin(Loss):
    def __init__(self, weight, margin):
        super().__init__(weight)
        self.margin = torch.nn.Parameter(torch.tensor(margin))

    def forward(self, features):
        cosines = (features.image_embeds[features.image_of_text] * features.text_embeds).sum(-1)
        return features.mean((self.margin - cosines).square())
"""
CONFIG = """
losses:
  itc: {temperature: 2e-1, learn_temperature: false}
  itm: {weight: 0}
  mine: {class: my_losses.Margin, weight: 0.25, margin: 0.75}
  concepts: {class: ConceptAlignmentLoss}
"""


def test_a_yaml_file_sets_options_and_adds_losses_that_are_monitored_and_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "photos", {"train": 12})
    for part in tiny():
        part.save_pretrained("start")
    (tmp_path / "my_losses.py").write_text(MY_LOSS)
    (tmp_path / "run.yaml").write_text(CONFIG)

    caption.main(
        [
            "--config=run.yaml",
            "--dataset_name=photos",
            "--model_name_or_path=start",
            "--output_dir=out",
            "--max_steps=2",
            "--head_fit_images=0",
        ]
    )

    logs = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][1]
    weights = {name[7:]: value for name, value in logs.items() if name.startswith("weight_")}
    assert weights == {"lm": 1, "itc": 0.5, "mine": 0.25, "concepts": 1}
    assert logs["grad_norm_mine"] > 0
    saved = load_file("out/model.safetensors")
    assert saved["losses.itc.temperature.log"].exp().item() == pytest.approx(0.2)
    assert 0.74 < saved["losses.mine.margin"] < 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"itc": {"temp": 1}}', "Its options are weight, temperature"),
        ('{"mine": {"weight": 1}}', "name its class"),
        ('{"mine": {"class": "nowhere.Mine"}}', 'cannot import "nowhere.Mine"'),
        ('{"mine": {"class": "json.loads"}}', "not a subclass of Loss"),
        ('{"itc": {"weight": "high"}}', "cannot take"),
        ('{"itc": 0.5}', "options by name"),
        ("itc=0.5", "options by name"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        choose_losses("caption", parse_flags(["--use_cpu", f"--losses={options}"])[1])

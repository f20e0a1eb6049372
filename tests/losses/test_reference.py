"""Against values computed by the BLIP authors' own code."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoProcessor

from hf_multiloss import ContrastiveLoss, ImageTextCollator, LanguageModelingLoss, MatchingLoss, MultiLossBlip

LOSSES = {"lm": LanguageModelingLoss, "itc": ContrastiveLoss, "itm": MatchingLoss}


CASES = [
    "caption",
    "caption with prompt",
    "two pairs",
    "one image twice",
    "queue and soft targets",
    "weighted answers",
]


def batch_of(case, processor, pixels, grouped):
    if "questions" in case:
        names = {"question": "questions", "answers": "answers", "weights": "weights"}
        columns = zip(*(case[name] for name in names.values()), strict=True)
        kind, texts = "questions", [dict(zip(names, row, strict=True)) for row in columns]
    else:
        kind, texts = "captions", case["captions"]
    records = {}
    for row, (image, text) in enumerate(zip(case["images"], texts, strict=True)):
        empty = {"image": Image.new("RGB", (8, 8)), "image_id": image, kind: []}
        records.setdefault(image if grouped else row, empty)[kind].append(text)
    batch = ImageTextCollator(processor, prompt=case.get("prompt", ""))(list(records.values()))
    return batch | {"pixel_values": pixels[[record["image_id"] for record in records.values()]]}


@pytest.mark.parametrize("grouped", [False, True], ids=["a record per pair", "a record per image"])
@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradient_norms_match_the_authors(shared, name, grouped):
    folder = shared / "reference"
    [case] = [case for case in json.loads((folder / "cases.json").read_text()) if case["name"] == name]
    model = MultiLossBlip.from_pretrained(folder / case["checkpoint"])
    options = {"queue_size": 7, "alpha": case["alpha"]} if "queued" in case else {}
    model.train().set_losses({loss: LOSSES[loss](**options) for loss in case["losses"]})
    processor = AutoProcessor.from_pretrained(folder / case["checkpoint"])
    pixels = load_file(folder / "images.safetensors")["pixel_values"]
    if "queued" in case:
        model(**batch_of(case["queued"], processor, pixels, grouped))

    losses = model(**batch_of(case, processor, pixels, grouped)).losses

    assert {loss: value.item() for loss, value in losses.items()} == pytest.approx(case["losses"], rel=1e-4)
    for loss, expected in case.get("grad_norms", {}).items():
        model.zero_grad()
        losses[loss].backward(retain_graph=True)
        norms = {
            part: torch.nn.utils.get_total_norm(
                [weight.grad for weight in getattr(model, part).parameters() if weight.grad is not None]
            ).item()
            for part in expected
        }
        assert norms == pytest.approx(expected, rel=1e-3)

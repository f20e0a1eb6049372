import random
from itertools import permutations
from math import comb
from statistics import fmean

import pytest
import torch
from transformers import BlipForImageTextRetrieval

from hf_multiloss import MultiLossBlip
from hf_multiloss.evaluation.metrics import recall
from hf_multiloss.training.validation import scoring
from tests.tiny import records, shaken, tiny, trainer_for


def test_ties_score_the_mean_over_every_order_of_the_items():
    rng = random.Random(0)
    for _ in range(30):
        scores = [rng.randint(0, 2) for _ in range(7)]
        right = [index == 0 or rng.random() < 0.15 for index in range(7)]
        orders = [sorted(order, key=lambda item: -scores[item]) for order in permutations(range(7))]
        expected = [fmean(any(right[item] for item in order[:k]) for order in orders) for k in (1, 5, 10)]

        [found] = recall.hit_chances(torch.tensor([scores]).double(), torch.tensor([right])).tolist()
        assert found == pytest.approx(expected)


@pytest.fixture
def saved(tmp_path):
    """A retriever, made from a captioner, whose scores differ well."""
    trainer = trainer_for(tmp_path, losses="retrieval")
    shaken(trainer.model, 0.2)
    trainer.save_model()
    return MultiLossBlip.from_pretrained(tmp_path), trainer.processing_class


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_constant_model_scores_chance(saved, tmp_path, value):
    for head in ("vision_proj", "text_proj", "itm_head"):
        getattr(saved[0], head).weight.data.fill_(value)
    data = [
        {"image": one["image"], "image_id": n, "captions": ["red " * (n + 1), "blue " * (n + 1)]}
        for n, one in enumerate(records(25))
    ]

    metrics = trainer_for(tmp_path, losses="retrieval", start=saved).evaluate(data)

    for prefix in ("eval", "eval_reranked"):
        for k in (1, 5, 10):
            assert metrics[f"{prefix}_text_to_image_r{k}"] == pytest.approx(k / 25)
            assert metrics[f"{prefix}_image_to_text_r{k}"] == pytest.approx(1 - comb(48, k) / comb(50, k))


def test_captions_that_the_tokenizer_cannot_tell_apart_score_chance(saved, tmp_path):
    data = [
        {"image": one["image"], "image_id": n, "captions": [f"unknown{n}"]}
        for n, one in enumerate(records(20))
    ]
    metrics = trainer_for(tmp_path, losses="retrieval", start=saved).evaluate(data)
    assert metrics["eval_image_to_text_r5"] == pytest.approx(5 / 20)
    assert metrics["eval_text_to_image_r10"] <= 11 / 20


@pytest.mark.parametrize("roomy", [True, False], ids=["states kept", "in pieces"])
@torch.no_grad()
def test_recall_is_that_of_sorting_stock_blips_scores(saved, tmp_path, monkeypatch, roomy):
    if not roomy:
        monkeypatch.setattr(recall, "SCORES_AT_ONCE", 100)
        monkeypatch.setattr(scoring, "MOST_BYTES_OF_KEPT_STATES", 10_000)
    data, processor = records(24), saved[1]
    pairs = [(record["image"].tobytes(), text) for record in data for text in record["captions"]]
    images = {record["image"].tobytes(): record["image"] for record in data}
    texts = list(dict.fromkeys(text for _, text in pairs))
    stock, report = BlipForImageTextRetrieval.from_pretrained(tmp_path, output_loading_info=True)
    inputs = processor(list(images.values()), texts, padding=True, return_tensors="pt")
    cosines = stock(**inputs, use_itm_head=False).itm_score
    inputs["input_ids"][:, 0] = stock.config.text_config.bos_token_id + 1
    logits = [
        stock(**{**inputs, "pixel_values": pixels.expand(len(texts), -1, -1, -1)}).itm_score
        for pixels in inputs["pixel_values"]
    ]
    fused = cosines + torch.stack(logits).diff(dim=-1)[..., 0]
    right = torch.tensor([[(image, text) in pairs for text in texts] for image in images])
    expected = {}
    queries = {"image_to_text": range(len(images)), "text_to_image": [texts.index(text) for _, text in pairs]}
    for (way, rows), turn in zip(queries.items(), (torch.clone, torch.t), strict=True):
        order = turn(cosines).argsort(descending=True)
        best = order[:, :7].gather(1, turn(fused).gather(1, order[:, :7]).argsort(descending=True))
        for prefix, ranking in {"": order, "reranked_": torch.cat([best, order[:, 7:]], 1)}.items():
            hits = turn(right).gather(1, ranking)[list(rows)]
            expected |= {
                f"test_{prefix}{way}_r{k}": hits[:, :k].any(1).double().mean().item() for k in (1, 5, 10)
            }

    options = {"rerank_top_k": 7, "per_device_eval_batch_size": 5}
    output = trainer_for(tmp_path, losses="retrieval", start=saved, **options).predict(data)

    assert not report["missing_keys"]
    assert expected["test_text_to_image_r5"] != expected["test_reranked_text_to_image_r5"]
    assert {name: output.metrics[name] for name in expected} == pytest.approx(expected)
    rows = [list(images).index(record["image"].tobytes()) for record in data]
    assert output.predictions == [texts[index] for index in cosines[rows].argmax(1)]


def test_an_itm_head_that_only_fills_the_stock_class_never_reranks(tmp_path):
    trainer = trainer_for(tmp_path, records(8), records(4), "retrieval", loss_weights="itc=1", max_steps=1)
    trainer.train()
    trainer.save_model()

    assert not [name for name in trainer.final_evaluation().metrics if "reranked" in name]
    assert not BlipForImageTextRetrieval.from_pretrained(tmp_path, output_loading_info=True)[1][
        "missing_keys"
    ]
    again = trainer_for(
        tmp_path, losses="retrieval", start=(MultiLossBlip.from_pretrained(tmp_path), tiny()[1])
    )
    assert again.model.new_parts == {"itm_head"}

"""A model keeps what validation showed of its heads, and prediction goes by that."""

import json
from itertools import product
from math import comb
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from transformers import BlipForConditionalGeneration

from hf_multiloss import InputError, Predictor, write_results
from hf_multiloss.cli import main
from hf_multiloss.evaluation.evaluators import matching, rerankers
from hf_multiloss.evaluation.evaluators.matching import auroc
from hf_multiloss.evaluation.metrics.recall import Ranking
from tests.tiny import described, records, trainer_for

TRAIN, VALIDATION = described(128), described(40, seed=1)
IMAGES = [one["image"] for one in VALIDATION[:6]]


def entry_of(folder):
    return json.loads((folder / "config.json").read_text())["multiloss"]


@pytest.fixture(scope="module")
def captioner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioner")
    options = {"learning_rate": 3e-3, "max_steps": 160, "prompt": "there is", "monitor_steps": 0}
    trainer = trainer_for(folder, TRAIN, VALIDATION, **options)
    before = trainer.predict(VALIDATION, metric_key_prefix="before")
    training = trainer.train()
    trainer.save_model()
    write_results(trainer, {"validation": VALIDATION}, before, training)
    return folder


def test_a_caption_run_scores_its_heads_beside_chance_and_the_model_keeps_that(captioner):
    results = json.loads((captioner / "all_results.json").read_text())
    for prefix, name in product(("before", "eval"), ("text_to_image_r1", "image_to_text_r5", "itm_auroc")):
        assert {f"{prefix}_{name}", f"{prefix}_chance_{name}"} <= results.keys()
    assert results["eval_text_to_image_r1"] > 3 * results["eval_chance_text_to_image_r1"]
    expected = {name: results[f"eval_{name}"] for name in ("itc_auroc", "itm_auroc")}
    assert entry_of(captioner)["head_scores"] == pytest.approx(expected, abs=1e-4)


def test_chance_and_auroc_are_those_of_counting():
    torch.manual_seed(0)
    queries, items = F.normalize(torch.randn(5, 3)), F.normalize(torch.randn(12, 3))
    items[7] = items[0]
    right = [(0, 0), (0, 0), (0, 1), (1, 2), (2, 3), (3, 3), (4, 4), (4, 5), (4, 6)]
    ranking, scores = Ranking(queries, items, torch.tensor(right), torch.ones(5)), queries @ items.T

    def share(own, others):
        return fmean((torch.sign(one - other).item() + 1) / 2 for one, other in product(own, others))

    held = [sorted({item for one, item in right if one == query}) for query in range(5)]
    wrong = [[item for item in range(12) if item not in own] for own in held]
    shares = [share(scores[row, held[row]], scores[row, wrong[row]]) for row in range(5)]
    chances = [fmean(1 - comb(12 - len(own), k) / comb(12, k) for own in held) for k in (1, 5, 10)]
    assert ranking.auroc() == pytest.approx(fmean(shares))
    assert ranking.chance() == pytest.approx(chances)
    assert auroc(scores[0, held[0]], scores[0, wrong[0]]) == pytest.approx(shares[0])


def test_heads_that_learned_nothing_are_named_and_refused(tmp_path, capsys):
    noise = [
        one | {"image": other["image"]} for one, other in zip(described(160), described(160, 5), strict=True)
    ]
    trainer = trainer_for(tmp_path, noise[:64], noise[64:], max_steps=4, eval_strategy="no")
    before = trainer.predict(trainer.eval_dataset, metric_key_prefix="before")
    training = trainer.train()
    trainer.save_model()
    write_results(trainer, {"validation": trainer.eval_dataset}, before, training)
    predictor, said = Predictor.from_pretrained(tmp_path), capsys.readouterr().out

    assert "embeddings are at chance" in said
    assert "ITM head is at chance" in said
    assert "\nitm_accuracy" not in said
    for job in (predictor.search, predictor.match):
        with pytest.raises(InputError, match=r"at chance: it._auroc is 0\.[456]"):
            job(IMAGES, "red")
    with pytest.raises(InputError, match="at chance"):
        predictor.classify(IMAGES, ["red", "blue"])
    assert len(predictor.caption(IMAGES)) == len(IMAGES)


def test_matching_goes_by_the_cosine_if_only_itm_is_at_chance(captioner):
    predictor = Predictor.from_pretrained(captioner)
    predictor.model.contents.head_scores["itm_auroc"] = 0.55
    with pytest.warns(UserWarning, match="ITM head is at chance"):
        [match] = predictor.match(IMAGES[0], "red")
    assert (match.probability, match.score) == (None, match.similarity)


def test_scores_of_earlier_weights_do_not_outlast_more_training(captioner, tmp_path):
    start = Predictor.from_pretrained(captioner)
    trainer = trainer_for(tmp_path, records(8), start=(start.model, start.processor), max_steps=1)
    trainer.train()
    trainer.save_model()
    assert {"head_scores", "reranker"} & entry_of(captioner).keys() == {"head_scores", "reranker"}
    assert not {"head_scores", "reranker"} & entry_of(tmp_path).keys()


@torch.no_grad()
def test_a_search_is_reranked_by_stock_blips_likelihood_or_not_at_all(captioner):
    predictor, stock = (
        Predictor.from_pretrained(captioner),
        BlipForConditionalGeneration.from_pretrained(captioner),
    )
    inputs = predictor.processor(IMAGES, ["there is red top left"] * len(IMAGES), return_tensors="pt")
    inputs["input_ids"][:, 0] = stock.config.text_config.bos_token_id
    logs = (
        stock(**inputs).logits.log_softmax(2)[:, 2:-1].gather(2, inputs["input_ids"][:, 3:, None]).sum((1, 2))
    )
    cosines = predictor.embed_images(IMAGES) @ predictor.embed_texts("red top left")[0]

    for name, expected in {"likelihood": logs + cosines, "none": cosines}.items():
        predictor.model.contents.reranker = name
        found = [hit.score for hit in predictor.search(IMAGES, "red top left", rerank=6)]
        assert found == pytest.approx(sorted(expected.tolist(), reverse=True), abs=1e-4)


@pytest.mark.parametrize(
    ("knowing", "itm_auroc", "kept"),
    [("itm", 0.9, "itm"), ("itm", 0.5, "none"), ("likelihood", 0.9, "likelihood"), ("none", 0.9, "none")],
)
def test_only_a_reranker_that_helps_is_kept(captioner, tmp_path, monkeypatch, knowing, itm_auroc, kept):
    monkeypatch.setattr(matching, "auroc", lambda *_: itm_auroc)
    start = Predictor.from_pretrained(captioner)
    likelihood = rerankers.rerankers(start.model, start.processor)["likelihood"]
    works = {name: lambda *pairs: -likelihood(*pairs) for name in ("itm", "likelihood")}
    works |= {knowing: likelihood} if knowing in works else {}
    monkeypatch.setattr(rerankers, "rerankers", lambda *_: works)
    start.model.text_proj.weight.data += start.model.text_proj.weight.std() * torch.randn(16, 32) / 2

    options = {"max_steps": 1, "learning_rate": 0}
    trainer = trainer_for(tmp_path, TRAIN, VALIDATION, start=(start.model, start.processor), **options)
    trainer.train()
    trainer.save_model()

    assert entry_of(tmp_path)["reranker"] == kept


@pytest.mark.parametrize("weights", ["itc=1,itm=0.5,lm=0.5", "itc=1,itm=0.5"])
def test_a_captioner_trained_on_for_retrieval_captions_if_lm_was_on(captioner, tmp_path, capsys, weights):
    start = Predictor.from_pretrained(captioner)
    expected, out = start.caption(IMAGES[0])[0].text, tmp_path / "out"
    options = {"loss_weights": weights, "max_steps": 2}
    trainer = trainer_for(out, TRAIN, None, "retrieval", (start.model, start.processor), **options)
    trainer.train()
    trainer.save_model()
    IMAGES[0].save(image := tmp_path / "0.png")

    if "lm" in weights:
        main(["predict", str(out), str(image)])
        assert capsys.readouterr().out.endswith(f"{image}\t{expected}\n")
    else:
        with pytest.raises(SystemExit, match="Give --query"):
            main(["predict", str(out), str(image)])

"""Each recipe from a saved checkpoint at the card's default precision, and then its result in use."""

import json
from importlib import import_module

import pytest
import torch

from hf_multiloss import Predictor
from hf_multiloss.experiment.demo.scenes import write_scenes
from tests.gpu.card import needs_card
from tests.tiny import shaken, tiny, tiny_dual

pytestmark = needs_card
pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    for name, questions in ("photos", False), ("questions", True):
        write_scenes(folder / name, {"train": 16, "validation": 4}, questions)
    for name, (model, processor) in ("blip", tiny()), ("dual", tiny_dual()):
        for part in (shaken(model), processor):
            part.save_pretrained(folder / name)
    return folder


def run(recipe, home, *more):
    places = {
        "model_name_or_path": "dual" if recipe == "dual_encoder" else "blip",
        "dataset_name": "questions" if recipe == "vqa" else "photos",
        "output_dir": recipe,
    }
    flags = [f"--{flag}={home / name}" for flag, name in places.items()]
    flags += [
        "--max_steps=2",
        "--eval_steps=2",
        "--monitor_steps=2",
        "--disable_tqdm=true",
        "--write_report=false",
    ]
    import_module(f"recipes.{recipe}").main([*flags, *more])
    return home / recipe


def uses(recipe, predictor, images):
    if recipe == "vqa":
        predictor.answer(images, "what colour")
        return [one.score for one in predictor.answer(images, "what colour", ["red", "blue green"])]
    if recipe == "dual_encoder":
        return [one.score for one in predictor.classify(images)]
    if recipe == "retrieval":
        return sorted(one.score for one in predictor.search(images, "a red circle", rerank=4))
    predictor.caption(images)
    return [value for one in predictor.match(images, "a red circle") for value in one]


@pytest.mark.parametrize("recipe", ["caption", "retrieval", "vqa", "dual_encoder"])
def test_a_recipe_trains_and_its_model_gives_on_the_card_what_it_gives_on_a_cpu(home, recipe):
    folder = run(recipe, home, *["--max_new_tokens=4"] * (recipe in ("caption", "vqa")))

    results = json.loads((folder / "all_results.json").read_text())
    assert results["eval_loss_lm" if recipe in ("caption", "vqa") else "eval_loss"] > 0
    assert results["eval_loss"] != results["before_loss"]
    images, on_card = sorted(home.glob("photos/validation/*.png")), Predictor.from_pretrained(folder)
    assert on_card.model.device.type == "cuda"
    expected = uses(recipe, Predictor.from_pretrained(folder, "cpu"), images)
    assert uses(recipe, on_card, images) == pytest.approx(expected, abs=0.05, rel=0.05)


def test_bootstrapping_runs(home):
    folder = run("bootstrap", home, "--max_new_tokens=4", "--loss_weights=lm=1")
    results = json.loads((folder / "all_results.json").read_text())
    assert results["eval_loss_lm"] < results["before_loss_lm"]


def test_an_audit_scores_as_on_a_cpu(home):
    from hf_multiloss import audit

    found = (
        audit(home / "photos", home / f"audit-{one}", home / "blip", device=one) for one in ("cuda", "cpu")
    )
    scores = torch.tensor([[pair.score for pair in findings.pairs] for findings in found])
    assert scores.corrcoef()[0, 1] > 0.9

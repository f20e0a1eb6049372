"""`hf-multiloss evaluate`, and several datasets in one run."""

import json
import math

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from hf_multiloss import Predictor, evaluate, parse_flags
from hf_multiloss.cli import main
from hf_multiloss.evaluation.metrics.tallies import Tally, interval
from hf_multiloss.experiment.data import load_splits
from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import caption
from tests.data.reading import picture, tar
from tests.tiny import captioned, labelled, questions, records, save_folder, tiny_dual, trainer_for


@pytest.fixture
def scores_of(capsys):
    def run(*words):
        main(["evaluate", *map(str, words), "--format=json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_a_test_only_folder_gets_the_coco_scorers_cider_and_a_better_model_is_told(
    scores_of, scene_captioner, untrained, tmp_path
):
    data = captioned(24, seed=4)
    folder = save_folder(tmp_path / "data", {"test": data})
    written = Predictor.from_pretrained(scene_captioner).caption([one["image"] for one in data])
    texts = dict(enumerate(one["captions"] for one in data)), dict(enumerate([one.text] for one in written))

    alone = scores_of(scene_captioner, folder)
    both = scores_of(untrained[0], scene_captioner, folder)

    assert (alone["split"], alone["images"]) == ("test", 24)
    assert alone["cider"] == pytest.approx(Cider().compute_score(*texts)[0], rel=1e-3)
    assert alone["intervals"]["cider"][0] < alone["cider"] < alone["intervals"]["cider"][1]
    assert both["differences"]["cider"]["beyond_noise"]
    assert not scores_of(scene_captioner, scene_captioner, folder)["differences"]["cider"]["beyond_noise"]


def test_the_interval_of_a_mean_is_the_textbooks():
    values = np.random.default_rng(1).normal(size=400)
    half = 1.96 * values.std() / math.sqrt(len(values))
    found = interval(Tally([(one, 1) for one in values]).resampled())
    assert found == pytest.approx((values.mean() - half, values.mean() + half), abs=0.15 * half)


@pytest.mark.parametrize(
    ("task", "data"), [("retrieval", records), ("vqa", questions), ("dual_encoder", labelled)]
)
def test_it_gives_a_runs_scores_and_resamples_the_same_ones(tmp_path, task, data, monkeypatch):
    start = tiny_dual() if task == "dual_encoder" else None
    trainer = trainer_for(tmp_path, data(12), None, task, start, max_steps=2, compared_texts_per_image=0)
    trainer.train()
    trainer.save_model()
    monkeypatch.setattr(Tally, "resampled", lambda one: np.array([one.score(np.sum(one.rows, 0).tolist())]))

    [found] = evaluate(tmp_path, data(12, seed=1), rerank_top_k=16 * (task == "retrieval")).models

    expected = trainer.predict(data(12, seed=1)).metrics
    assert found.metrics == pytest.approx(
        {name: expected[f"test_{name}"] for name in found.metrics}, abs=1e-6
    )
    assert {*trainer.plan.task.metrics} <= found.resampled.keys()
    assert {name: one[0] for name, one in found.resampled.items()} == pytest.approx(
        {name: found.metrics[name] for name in found.resampled}
    )


def test_the_report_shows_a_caption_as_text_and_replaces_no_other_file(untrained, tmp_path, browser):
    marked_up = "<img src=x onerror=alert(1)> red"
    data = [one | {"captions": [marked_up]} for one in records(3)]
    evaluate(untrained, data, report=tmp_path / "scores.html")

    (page := browser.new_page()).goto((tmp_path / "scores.html").as_uri())
    assert page.get_by_text(marked_up).count() == page.locator("img").count() == 3
    with pytest.raises(ValueError, match="not a report of ours"):
        evaluate(untrained, data, report=untrained[0] / "config.json")


def test_datasets_add_up_and_another_is_scored_apart(scores_of, untrained, tmp_path, capsys):
    write_scenes(tmp_path / "one", {"train": 6, "validation": 2})
    files = {
        f"{n}.{kind}": one for n in range(5) for kind, one in (("png", picture(n)), ("txt", "a red circle"))
    }
    (tmp_path / "two.tar").write_bytes(tar(files))
    other = save_folder(tmp_path / "other", {"test": records(3, seed=7)})
    flags = [f"--dataset_name={tmp_path / name}" for name in ("one", "two.tar")]
    flags += [f"--eval_dataset_name={other}", f"--model_name_or_path={untrained[0]}", "--use_cpu"]
    flags += [f"--output_dir={tmp_path / 'run'}", "--max_steps=2", "--write_report=false"]

    data = load_splits(*parse_flags(flags))
    caption.main(flags)

    assert len(data["train"]) + len(data["validation"]) == 13
    assert {one[:2] for one in data["validation"]["image_id"]} == {"1/", "2/"}
    shown = capsys.readouterr().out
    assert "step 1/2  loss " in shown
    assert "{'" not in shown
    results = json.loads((tmp_path / "run/all_results.json").read_text())
    for prefix, model in ("before", untrained[0]), ("eval", tmp_path / "run"):
        assert results[f"{prefix}_set1_text_to_image_r1"] == scores_of(model, other)["text_to_image_r1"]


def test_a_recipes_help_is_short_and_the_rest_comes_on_request(capsys):
    shown = {}
    for wish in ("--help", "--help_all"):
        with pytest.raises(SystemExit):
            caption.main([wish])
        shown[wish] = capsys.readouterr().out
    assert len(shown["--help"].splitlines()) < 160
    assert (
        shown["--help"].index("Data:")
        < shown["--help"].index("--dataset_name  ")
        < shown["--help"].index("Model:")
    )
    assert "--adam_beta1" in shown["--help_all"]
    assert "--adam_beta1" not in shown["--help"]

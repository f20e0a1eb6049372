"""The retrieval, VQA and dual-encoder recipes. What they share with captioning is in `test_recipe`."""

import json

import pytest

from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import dual_encoder, retrieval, vqa
from tests.tiny import tiny_dual

DEMOS = {retrieval: "text_to_image_r5", vqa: "vqa_accuracy", dual_encoder: "accuracy"}


def results_of(folder):
    return json.loads((folder / "all_results.json").read_text())


@pytest.mark.full
@pytest.mark.parametrize("recipe", DEMOS, ids=lambda recipe: recipe.__name__)
def test_the_whole_demo_learns(tmp_path, recipe):
    recipe.main([f"--output_dir={tmp_path}", "--use_cpu", "--do_predict", "--disable_tqdm=true"])

    results, metric = results_of(tmp_path), DEMOS[recipe]
    assert results[f"before_{metric}"] < 0.3
    assert min(results[f"eval_{metric}"], results[f"test_{metric}"]) >= 0.7
    rows = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert len(rows) == (300 if recipe is vqa else 100)
    assert sum(row["prediction"] in row["references"] for row in rows) > 0.7 * len(rows)


@pytest.mark.parametrize("recipe", DEMOS, ids=lambda recipe: recipe.__name__)
def test_a_short_demo_improves_and_a_new_run_goes_on_from_its_result(tmp_path, recipe):
    first, second, metric = tmp_path / "first", tmp_path / "second", DEMOS[recipe]
    flags = ["--use_cpu", "--disable_tqdm=true", "--write_report=false"]
    recipe.main([*flags, f"--output_dir={first}", "--num_train_epochs=1"])
    recipe.main([*flags, f"--output_dir={second}", f"--model_name_or_path={first}", "--max_steps=1"])

    results = results_of(first)
    assert results[f"eval_{metric}"] > results[f"before_{metric}"] + 0.1
    scores = {
        name[5:]
        for name in results
        if name.startswith("eval_") and "time" not in name and "per_s" not in name
    }
    assert {name: results_of(second)[f"before_{name}"] for name in scores} == pytest.approx(
        {name: results[f"eval_{name}"] for name in scores}, rel=1e-4
    )


def test_a_labels_file_names_the_classes(tmp_path):
    write_scenes(tmp_path / "photos", {"train": 6})
    (tmp_path / "labels.csv").write_text(
        "Image;Class\n" + "".join(f"000{n}.png;00{n % 2}\n" for n in range(6))
    )
    for part in tiny_dual():
        part.save_pretrained(tmp_path / "start")
    flags = {
        "dataset_name": "photos",
        "labels_file": "labels.csv",
        "model_name_or_path": "start",
        "output_dir": "out",
    }

    dual_encoder.main([*(f"--{flag}={tmp_path / name}" for flag, name in flags.items()), "--max_steps=1"])

    assert json.loads((tmp_path / "out/config.json").read_text())["multiloss"]["classes"] == ["000", "001"]

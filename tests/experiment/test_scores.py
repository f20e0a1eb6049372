"""A recipe's scores are of images that it never trained on, and say when they mislead."""

import json
import random
import shutil

import pytest
from datasets import concatenate_datasets

from hf_multiloss import ImageTextCollator, load_image_text
from hf_multiloss.cli import main
from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import ablation, caption
from tests.data.reading import tar
from tests.tiny import records, tiny, trainer_for


def run(flags, folder, *more):
    caption.main([*flags, f"--output_dir={folder}", "--write_report=false", "--loss_weights=lm=1", *more])
    rows = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
    return [row["image_id"] for row in rows], json.loads((folder / "all_results.json").read_text())


@pytest.mark.parametrize("streaming", [False, True])
def test_the_same_images_are_held_out_after_sorting_copying_and_with_another_seed(flags, tmp_path, streaming):
    shutil.rmtree(tmp_path / "photos")
    write_scenes(tmp_path / "photos", {"train": 60})
    table = tmp_path / "photos/train/metadata.jsonl"
    rows = list(map(json.loads, table.read_text().splitlines()))

    def held_out(name, rows, *more):
        if streaming:
            files = {f"{n}.png": (table.parent / row["file_name"]).read_bytes() for n, row in enumerate(rows)}
            shard = {
                name: one for key in files for name, one in ((key, files[key]), (key[:-3] + "txt", "red"))
            }
            (source := tmp_path / f"{name}.tar").write_bytes(tar(shard))
        else:
            (source := table).write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = [f"--dataset_name={source}", *flags[1:], "--max_new_tokens=2", f"--streaming={streaming}"]
        return set(run(own, tmp_path / name, *more)[0])

    first = held_out("first", rows)
    copies = [row | {"file_name": f"copy-{row['file_name']}"} for row in rows]
    for row, copy in zip(rows, copies, strict=True):
        shutil.copy(table.parent / row["file_name"], table.parent / copy["file_name"])

    second = held_out("second", random.Random(0).sample(rows + copies, 120), "--seed=1")

    assert 2 <= len(first) <= 14
    assert second == (
        first if streaming else first | {name.replace("train/", "train/copy-") for name in first}
    )


def test_a_ruined_model_is_called_worse_though_cider_stays_0(flags, tmp_path, capsys):
    _, results = run(flags, tmp_path / "out", "--max_eval_samples=1", "--learning_rate=3", "--warmup_steps=0")
    main(["report", str(tmp_path / "out")])

    assert results["before_cider"] == results["eval_cider"] == 0
    for said in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "WORSE than the starting model: loss_lm" in said


def test_the_verdict_follows_the_metric_that_the_user_chose(flags, tmp_path, capsys):
    _, results = run(flags, tmp_path / "out", "--metric_for_best_model=loss", "--greater_is_better=true")
    assert results["eval_loss"] < results["before_loss"]
    assert "WORSE than the starting model: loss went" in capsys.readouterr().out


def test_references_that_max_new_tokens_cuts_are_told_and_counted(tmp_path, capsys):
    data = [
        one | {"captions": ["red " * words]} for one, words in zip(records(4), (2, 5, 6, 50), strict=True)
    ]
    cut = trainer_for(tmp_path, data[:1], data, max_new_tokens=5)
    assert "--max_new_tokens 5 is too few for 2 texts" in capsys.readouterr().err
    assert cut.evaluate()["eval_references_over_max_new_tokens"] == 2

    covering = trainer_for(tmp_path, data[:1], data, max_new_tokens=None)
    assert covering.model.generation_config.max_new_tokens == 51
    assert "eval_references_over_max_new_tokens" not in covering.evaluate()


def test_two_joined_datasets_keep_their_images_apart_though_the_names_repeat(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        for number, one in enumerate(records(2, seed=ord(name))):
            one["image"].save(tmp_path / name / f"000{number}.png")
            (tmp_path / name / f"000{number}.txt").write_text("red")
    joined = concatenate_datasets([load_image_text(tmp_path / name)["train"] for name in "ab"])
    assert len(set(joined["image_id"])) == 2

    assert len(ImageTextCollator(tiny()[1])(list(joined))["image_keys"].unique()) == 4


def test_an_ablation_does_not_mix_two_datasets(flags, tmp_path):
    command = [*flags, "--max_steps=1", "--write_report=false", "--max_new_tokens=2", "--settings", "lm=1"]
    ablation.main([*command, "--seeds", "1"])
    table = tmp_path / "photos/train/metadata.jsonl"
    table.write_text(table.read_text().replace("red", "blue"))

    with pytest.raises(SystemExit, match="another dataset"):
        ablation.main([*command, "--seeds", "1", "2"])

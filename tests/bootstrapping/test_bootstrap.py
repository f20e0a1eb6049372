"""`recipes/bootstrap.py`, from a tiny captioner that knows the scenes."""

import json
import shutil
import subprocess

import pytest

from hf_multiloss import MultiLossTrainer, Predictor
from hf_multiloss.bootstrapping import stages
from hf_multiloss.common.flags import overridden
from recipes import bootstrap
from tests.benchmarks.noise import spoiled
from tests.distributed.launching import ACCELERATE, ROOT, port_flag, weights
from tests.tiny import captioned, save_folder

TRAIN, WRONG = spoiled(captioned(64), 0.3, "swaps", seed=0)
VALIDATION, _ = spoiled(captioned(12, seed=1), 0.5, "boilerplate", seed=0)
TEST = captioned(3, seed=2)
SCORED = {one["label"].partition(" ")[2] for one in VALIDATION + TEST}  # their shapes and places
UNLABELED = [one for one in captioned(60, seed=3) if one["label"].partition(" ")[2] not in SCORED]


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    save_folder(folder / "photos", {"train": TRAIN, "validation": VALIDATION, "test": TEST})
    save_folder(folder / "more", {"new": UNLABELED, "copies": [TRAIN[0], VALIDATION[0], TEST[0]]})
    VALIDATION[1]["image"].resize((96, 96)).save(folder / "more/copies/saved-again.jpg")
    return folder


@pytest.fixture(scope="module")
def flags(home, scene_captioner):
    def for_run(folder, batch=8):
        places = {"dataset_name": home / "photos", "unlabeled_images": home / "more", "output_dir": folder}
        options = {
            "model_name_or_path": scene_captioner,
            "per_device_train_batch_size": batch,
            "max_steps": 6,
        }
        options |= {"save_steps": 3, "eval_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        return [f"--{name}={value}" for name, value in (places | options | {"adam_epsilon": 1e-3}).items()]

    return for_run


@pytest.fixture(scope="module")
def rounds(home, flags):
    """What each round's trainer was given, in a run that nothing stopped."""
    seen, train = [], MultiLossTrainer.train

    def watched(trainer, **options):
        seen.append((list(trainer.train_dataset), list(trainer.eval_dataset)))
        return train(trainer, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MultiLossTrainer, "train", watched)
        bootstrap.main(flags(home / "whole"))
    return seen


def pairs_in(records):
    return sorted((one["image"], text) for one in records for text in one["captions"])


def test_the_rounds_train_on_the_kept_captions_and_then_on_the_accepted_ones_too(home, rounds):
    scores = lines(home / "whole/bootstrap/audit/scores.jsonl")
    written = lines(home / "whole/bootstrap/written.jsonl")
    kept = [(row["image"], row["caption"]) for row in scores if not row["suspect"]]
    accepted = [(row["image"], row["caption"]) for row in written if row["accepted"]]
    (first, _), (second, _) = rounds

    assert sum(row["suspect"] and wrong for row, wrong in zip(scores, WRONG, strict=True)) > 0.7 * sum(WRONG)
    assert pairs_in(first) == sorted(kept)
    assert pairs_in(second) == sorted(kept + accepted)
    assert sorted((one["image"], text) for one in second for text in one["model_written"]) == sorted(accepted)
    assert all(row["model_written"] is True for row in written)
    assert len(accepted) > len(written) / 2


def test_captions_are_written_for_doubted_and_new_images_and_never_for_scored_ones(home, rounds):
    doubted = {row["image"] for row in lines(home / "whole/bootstrap/audit/scores.jsonl") if row["suspect"]}
    written = [row["image"] for row in lines(home / "whole/bootstrap/written.jsonl")]

    assert sorted(written) == sorted(doubted | set(map(str, home.glob("more/new/*.png"))))
    for _, validation in rounds:
        assert [one["captions"] for one in validation] == [one["captions"] for one in VALIDATION]


def test_held_out_images_that_this_run_does_not_score_are_not_uncaptioned(tmp_path, flags):
    photos = save_folder(tmp_path / "photos", {"train": captioned(80)})
    own = [f"--dataset_name={photos}", f"--unlabeled_images={photos}", "--max_eval_samples=2"]
    bootstrap.main(overridden(flags(tmp_path / "run"), own))

    audited = {row["image"] for row in lines(tmp_path / "run/bootstrap/audit/scores.jsonl")}
    assert len(audited) < 78
    assert {row["image"] for row in lines(tmp_path / "run/bootstrap/written.jsonl")} <= audited


def test_the_result_is_scored_against_the_starting_model(home, rounds, scene_captioner):
    rows = lines(home / "whole/predictions.jsonl")
    for column, model in (("before", scene_captioner), ("prediction", home / "whole")):
        captions = Predictor.from_pretrained(model).caption([row["image"] for row in rows], max_new_tokens=30)
        assert [row[column] for row in rows] == [one.text for one in captions]


def test_the_filter_rejects_what_a_bad_captioner_writes(tmp_path, flags, monkeypatch):
    texts = [one["captions"][0] for one in captioned(200, seed=4)]
    monkeypatch.setattr(stages, "sample_captions", lambda _, __, images, seed: texts[: len(images)])
    bootstrap.main(flags(tmp_path))

    written = lines(tmp_path / "bootstrap/written.jsonl")
    assert sum(row["accepted"] for row in written) < 0.25 * len(written)


def test_a_run_that_is_stopped_in_every_stage_ends_as_one_that_was_not(home, flags, rounds, tmp_path):
    def stop_after(owner, name, call):
        calls, real = [], getattr(owner, name)

        def stopping(*given, **options):
            calls.append(real(*given, **options))
            if len(calls) == call:
                raise KeyboardInterrupt
            return calls[-1]

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(owner, name, stopping)
            bootstrap.main([*flags(tmp_path), "--resume_from_checkpoint=true"])

    stop_after(stages, "audit_with", 1)
    stop_after(MultiLossTrainer, "_save_checkpoint", 1)
    stop_after(stages, "judge_captions", 1)
    stop_after(MultiLossTrainer, "_save_checkpoint", 1)
    assert (tmp_path / "checkpoint-3").is_dir()
    bootstrap.main([*flags(tmp_path), f"--resume_from_checkpoint={tmp_path}", "--skip_bad_records"])

    assert weights(tmp_path).equal(weights(home / "whole"))


def test_two_processes_find_write_and_learn_the_same_as_one(home, flags, rounds, tmp_path, scene_captioner):
    launcher = [*ACCELERATE, "--multi_gpu", "--num_processes=2", port_flag(), "-m", "recipes.bootstrap"]
    subprocess.run([*launcher, *flags(tmp_path, batch=4)], cwd=ROOT, check=True, timeout=600)

    for name in ("audit/scores.jsonl", "written.jsonl"):
        one, two = (lines(folder / "bootstrap" / name) for folder in (home / "whole", tmp_path))
        assert two == [pytest.approx(row, abs=0.01) for row in one]
    goal, start = weights(home / "whole/bootstrap/captioner"), weights(scene_captioner)
    assert (weights(tmp_path / "bootstrap/captioner") - goal).norm() < 1e-3 * (goal - start).norm()
    assert (weights(tmp_path) - weights(home / "whole")).norm() < 1e-3 * weights(tmp_path).norm()


def test_an_earlier_run_is_kept_unless_it_is_to_be_replaced(home, flags, rounds, tmp_path):
    folder = shutil.copytree(home / "whole", tmp_path / "run")
    (tmp_path / "mine/bootstrap").mkdir(parents=True)
    for more, message in [
        (flags(folder), "already holds a run"),
        ([*flags(folder), "--resume_from_checkpoint=true", "--seed=1"], "other --seed"),
        ([*flags(folder), f"--resume_from_checkpoint={home / 'whole'}"], "its own --output_dir"),
        ([*flags(folder), "--overwrite_output_dir", f"--unlabeled_images={folder}/bootstrap"], "it reads"),
        ([*flags(tmp_path / "mine"), "--overwrite_output_dir"], "not of a bootstrapping run"),
        ([*flags(tmp_path / "new"), '--losses={"c": {"class": "ClassificationLoss"}}'], "no labels"),
        ([*flags(tmp_path / "new"), "--streaming"], "neither --streaming"),
        ([*flags(tmp_path / "new"), f"--unlabeled_images={tmp_path / 'mine'}"], "no images"),
    ]:
        with pytest.raises(SystemExit, match=message):
            bootstrap.main(more)
    assert weights(folder).equal(weights(home / "whole"))

    others = ["--seed=1", "--use_peft", "--itc_queue_size=4", "--bf16", "--metric_for_best_model=loss"]
    bootstrap.main([*flags(folder), "--overwrite_output_dir", *others])
    assert "improvement_loss_lm" in json.loads((folder / "all_results.json").read_text())
    assert not weights(folder).equal(weights(home / "whole"))
    assert lines(folder / "bootstrap/written.jsonl") != lines(home / "whole/bootstrap/written.jsonl")


@pytest.mark.full
def test_the_demo_improves_on_its_starting_model(tmp_path):
    bootstrap.main([f"--output_dir={tmp_path}", "--use_cpu"])
    results = json.loads((tmp_path / "all_results.json").read_text())
    assert results["eval_cider"] > 1.1 * results["before_cider"]

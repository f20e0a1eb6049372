"""Resuming honours a change, or refuses it. It never ignores one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hf_multiloss import InputError, MultiLossArguments, MultiLossTrainer
from recipes import caption
from tests.tiny import records, tiny, trainer_for

RUN = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
TRAIN, VALIDATION = records(8), records(3, seed=9)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer_for(folder, TRAIN, VALIDATION, **RUN).train()
    return str(folder / "checkpoint-1")


def with_images_of(data, others):
    return [one | {"image": other["image"]} for one, other in zip(data, others, strict=True)]


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("train", "validation", "name"),
    [
        (records(8, seed=1), VALIDATION, "training"),
        (with_images_of(TRAIN, records(8, seed=1)), VALIDATION, "training"),
        (TRAIN[::-1], VALIDATION, "training"),
        (TRAIN, records(3, seed=1), "evaluation"),
    ],
    ids=["other data", "other images", "another order", "other validation"],
)
def test_other_data_of_the_same_size_is_refused(tmp_path, checkpoint, train, validation, name, skips):
    with pytest.raises(InputError, match=f"had other {name} data"):
        trainer_for(tmp_path, train, validation, skip_bad_records=skips, **RUN).train(checkpoint)


def test_skipping_admits_lost_records_but_not_other_data(tmp_path, checkpoint):
    with pytest.raises(InputError, match="had other training data"):
        trainer_for(tmp_path, records(7, seed=1), VALIDATION, skip_bad_records=True, **RUN).train(checkpoint)
    assert (
        trainer_for(tmp_path, TRAIN[1:], VALIDATION, skip_bad_records=True, **RUN)
        .train(checkpoint)
        .global_step
        == 2
    )


def test_a_mended_image_and_more_steps_are_honoured(tmp_path, checkpoint):
    mended = [*with_images_of(TRAIN[:1], records(1, seed=1)), *TRAIN[1:]]
    assert (
        trainer_for(tmp_path, mended, VALIDATION, **RUN | {"max_steps": 3}).train(checkpoint).global_step == 3
    )


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.5},
        {"head_learning_rate": 0.5},
        {"weight_decay": 0.0},
        {"adam_beta2": 0.9},
        {"optim": "sgd"},
        {"metric_for_best_model": "loss"},
    ],
    ids=str,
)
def test_a_setting_that_the_checkpoint_would_overrule_is_refused(tmp_path, checkpoint, change):
    with pytest.raises(InputError, match=f"trained with {next(iter(change))} = .*another --output_dir"):
        trainer_for(tmp_path, TRAIN, VALIDATION, **RUN, **change).train(checkpoint)


def test_so_is_a_setting_of_the_users_own_optimizer(tmp_path):
    def trainer(momentum):
        model, processor = tiny()
        args = MultiLossArguments(str(tmp_path), use_cpu=True, write_report=False, **RUN)
        own = torch.optim.SGD, {"lr": 0.1, "momentum": momentum}
        return MultiLossTrainer(model, args, None, TRAIN, None, processor, optimizer_cls_and_kwargs=own)

    trainer(0.9).train()
    trainer(0.9).train(True)
    with pytest.raises(InputError, match="optimizer of your own"):
        trainer(0.5).train(True)


def test_a_new_rate_is_refused_for_a_run_of_format_1_too(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "released/format-1", tmp_path / "stored"))
    flags = json.loads(Path("expected.json").read_text())["flags"]["stopped"]
    with pytest.raises(SystemExit, match=r"learning_rate = \[0.001, 0.01\], not 0.5"):
        caption.main([*flags, "--learning_rate=0.5", "--output_dir=stopped", "--resume_from_checkpoint=true"])


def test_the_rest_of_a_run_may_go_without_evaluations(tmp_path, checkpoint):
    trainer = trainer_for(tmp_path, TRAIN, VALIDATION, eval_strategy="no", **RUN)
    assert trainer.train(checkpoint).global_step == 2

"""The trainer settles what the user left open, and leaves the user's objects as they were."""

import copy
import dataclasses

import pytest

from hf_multiloss import MultiLossArguments, MultiLossTrainer
from tests.tiny import questions, records, three_losses, tiny, trainer_for


def trainer_with(args, task):
    data = (questions if task == "vqa" else records)(12)
    model, processor = tiny()
    return MultiLossTrainer(model, args, None, data, data, processor, task)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"use_peft": True, "bf16": True},
        {"memory_limit_gb": 0.006, "gradient_checkpointing_kwargs": {"preserve_rng_state": True}},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 1},
            "eval_strategy": "epoch",
        },
    ],
    ids=str,
)
def test_a_run_changes_nothing_in_the_users_arguments(tmp_path, given):
    given = {"use_cpu": True, "max_steps": 1, "max_new_tokens": 2, "write_report": False} | given
    untouched = copy.deepcopy(given)
    args = MultiLossArguments(str(tmp_path), **given)
    before = dataclasses.asdict(args)

    trainer = trainer_with(args, "caption")
    trainer.train()

    assert (dataclasses.asdict(args), given) == (before, untouched)
    assert (args.learning_rate, args.save_steps, args.load_best_model_at_end) == (None, None, None)
    assert trainer.args.activation_checkpointing == ("memory_limit_gb" in given)


@pytest.mark.parametrize(
    ("task", "change", "rates"),
    [("caption", {}, (1e-4, 1e-5)), ("vqa", {}, (5e-5, 1e-5)), ("caption", {"use_peft": True}, (5e-4, 5e-4))],
)
def test_replaced_arguments_still_evaluate_keep_the_best_and_get_the_tasks_rates(
    tmp_path, task, change, rates
):
    args = MultiLossArguments(str(tmp_path), use_cpu=True)
    trainer_with(args, "retrieval")

    settled = trainer_with(dataclasses.replace(args, seed=1, **change), task).args

    assert (settled.learning_rate, settled.vision_learning_rate) == rates
    assert (settled.eval_strategy, settled.eval_steps, settled.save_steps) == ("steps", 2, 2)
    assert settled.load_best_model_at_end
    assert settled.metric_for_best_model == {"caption": "cider", "vqa": "vqa_accuracy"}[task]


def test_replaced_arguments_keep_their_compiler_and_can_change_precision(tmp_path):
    args = MultiLossArguments(str(tmp_path), use_cpu=True, torch_compile_backend="eager", bf16=True)
    again = dataclasses.replace(args, bf16=False)
    assert (again.torch_compile_backend, again.precision) == ("eager", "no")
    compiling = MultiLossArguments(str(tmp_path), use_cpu=True, torch_compile=True)
    assert not dataclasses.replace(compiling, torch_compile=False).torch_compile


def test_a_trainer_that_only_scores_takes_the_arguments_of_one_that_trains(tmp_path):
    options = {"load_best_model_at_end": True, "metric_for_best_model": "cider", "save_strategy": "steps"}
    assert len(trainer_for(tmp_path, **options).predict(records(2)).predictions) == 2


def test_loss_weights_leave_the_users_losses_their_weights_and_train_their_parameters(tmp_path):
    losses = three_losses()
    temperature = losses["itc"].temperature().item()
    trainer = trainer_for(tmp_path, records(4), None, losses, loss_weights="lm=2,itc=3", max_steps=2)

    trainer.train()

    assert {name: loss.weight for name, loss in losses.items()} == {"lm": 1, "itc": 0.7, "itm": 0.4}
    logs = trainer.state.log_history[0]
    assert logs["loss"] == pytest.approx(2 * logs["loss_lm"] + 3 * logs["loss_itc"])
    assert losses["itc"].temperature().item() != temperature
    assert trainer.model.losses["itc"] is losses["itc"]


def test_the_plan_is_frozen(tmp_path):
    with pytest.raises(dataclasses.FrozenInstanceError):
        trainer_for(tmp_path).plan.rates = None

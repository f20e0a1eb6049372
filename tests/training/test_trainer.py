import math
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import PreTrainedModel, Trainer

from hf_multiloss import (
    ContrastiveLoss,
    ImageTextCollator,
    InputError,
    LanguageModelingLoss,
    MatchingLoss,
    MultiLossArguments,
    MultiLossBlip,
    MultiLossTrainer,
    Predictor,
)
from hf_multiloss.experiment.demo.scenes import WORDS
from tests.tiny import records, three_losses, tiny, trainer_for


def logs_with(trainer, key):
    return [entry for entry in trainer.state.log_history if key in entry]


def test_each_loss_is_logged_beside_the_total_and_reaches_tensorboard(tmp_path):
    options = {"max_steps": 4, "logging_steps": 2, "gradient_accumulation_steps": 2, "monitor_steps": 4}
    trainer = trainer_for(tmp_path, records(20), records(5, 1), report_to="tensorboard", **options)
    trainer.train()

    assert [entry["step"] for entry in logs_with(trainer, "loss")] == [1, 2, 4]
    for prefix in ("", "eval_"):
        assert logs_with(trainer, f"{prefix}loss")
        for entry in logs_with(trainer, f"{prefix}loss"):
            lm, itc, itm = (entry[f"{prefix}loss_{name}"] for name in ("lm", "itc", "itm"))
            assert entry[f"{prefix}loss"] == pytest.approx(lm + 0.5 * itc + 0.5 * itm, rel=1e-5)
    [events] = tmp_path.rglob("events.*")
    tags = EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert {
        "train/loss_lm",
        "train/loss_itc",
        "train/loss_itm",
        "eval/loss_itm",
        "eval/cider",
        "train/grad_norm_itc",
    } <= set(tags)


def test_a_step_is_plain_gradient_descent_on_the_weighted_sum(tmp_path):
    data = records(6)
    losses = {"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0.3)}
    rates = {
        "learning_rate": 0.1,
        "vision_learning_rate": 0.2,
        "head_learning_rate": 0.5,
        "warmup_steps": 0,
        "head_warmup_steps": 0,
    }
    plain = {"optim": "sgd", "max_grad_norm": 0, "weight_decay": 0, "augment": False, "max_steps": 1}
    trainer = trainer_for(tmp_path, data, losses=losses, **rates, **plain)
    model = trainer.model
    model(**ImageTextCollator(trainer.processing_class)(data)).loss.backward()
    rate_of = {"vision_model": 0.2, "text_encoder": 0.1, "text_decoder": 0.1}
    expected = {
        name: weight - rate_of.get(name.partition(".")[0], 0.5) * weight.grad
        for name, weight in model.named_parameters()
    }

    trainer.train()

    torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_new_heads_learn_before_their_gradient_reaches_the_towers(tmp_path):
    def moved_by_one_step(**options):
        plain = {"max_steps": 1, "warmup_steps": 0, "weight_decay": 0, "loss_weights": "itc=1,itm=1"}
        trainer = trainer_for(tmp_path / str(options), records(6), **plain, **options)
        before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
        trainer.train()
        after = trainer.model.state_dict()
        return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}

    heads = {"vision_proj", "text_proj", "itm_head", "losses"}
    assert moved_by_one_step(head_warmup_steps=1) == heads
    assert moved_by_one_step(head_warmup_steps=0) == heads | {"vision_model", "text_encoder", "text_decoder"}
    assert moved_by_one_step(head_warmup_steps=0, freeze_vision=True) == heads | {
        "text_encoder",
        "text_decoder",
    }


def test_a_loss_left_out_of_the_weights_builds_nothing(tmp_path):
    trainer = trainer_for(tmp_path, records(4), loss_weights="lm=2", max_steps=1)
    trainer.train()
    [entry] = logs_with(trainer, "loss")
    assert [key for key in entry if key.startswith("loss_")] == ["loss_lm"]
    assert entry["loss"] == pytest.approx(2 * entry["loss_lm"])
    assert trainer.model.text_encoder is trainer.model.itm_head is trainer.model.vision_proj is None


def test_sixteen_pairs_are_memorised_and_come_back_from_the_saved_model(tmp_path):
    images = [record["image"] for index, record in enumerate(records(21)) if index % 4 != 3]
    captions = [f"{WORDS[n]} {WORDS[(7 * n) % 16]} {WORDS[n // 4]}" for n in range(16)]
    pairs = [{"image": image, "captions": [text]} for image, text in zip(images, captions, strict=True)]
    options = {"learning_rate": 3e-3, "per_device_train_batch_size": 16, "prompt": "there is"}
    trainer = trainer_for(tmp_path, pairs, max_steps=200, augment=False, **options)

    trainer.train()
    trainer.save_model()

    assert [caption.text for caption in Predictor.from_pretrained(tmp_path).caption(images)] == captions


@pytest.mark.parametrize("case", ["batch of one", "one image repeated", "peaked"])
def test_degenerate_batches_train_with_finite_losses(tmp_path, case):
    data, losses, size = records(8), three_losses(), 4
    if case == "batch of one":
        data, size = [record | {"captions": record["captions"][:1]} for record in data], 1
    elif case == "one image repeated":
        data = [record | {"image": data[0]["image"]} for record in data]
    else:
        losses = {"itc": ContrastiveLoss(temperature=0.001), "itm": MatchingLoss()}
    options = {"max_steps": 6, "logging_steps": 1, "head_warmup_steps": 0, "learning_rate": 1e-2}
    trainer = trainer_for(tmp_path, data, losses=losses, per_device_train_batch_size=size, **options)

    trainer.train()

    assert len(logs_with(trainer, "loss")) == 6
    assert all(math.isfinite(value) for entry in logs_with(trainer, "loss") for value in entry.values())
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_run_keeps_its_best_model_and_its_last_checkpoint(tmp_path):
    scores, weights = iter([1.0, 9.0, 9.0, 2.0, 3.0]), []  # before training, and after each step

    def score(_):
        weights.append(trainer.model.vision_proj.weight.detach().clone())
        return {"cider": next(scores)}

    trainer = trainer_for(tmp_path, records(8), records(10), num_train_epochs=4, save_strategy=None)
    trainer.compute_metrics = score
    trainer.train()

    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-4"]
    assert torch.equal(trainer.model.vision_proj.weight, weights[2])
    assert not torch.equal(weights[2], weights[4])
    assert trainer.final_evaluation().metrics["eval_cider"] == 9.0


@pytest.mark.parametrize(
    ("validation", "metric"),
    [(records(1), "loss_lm"), (records(10), "cider"), ({"a": records(10), "b": records(2)}, "a_cider")],
)
def test_the_best_model_is_chosen_by_a_metric_that_the_data_can_give(tmp_path, validation, metric):
    trainer = trainer_for(tmp_path, records(8), validation, num_train_epochs=2, save_strategy=None)
    trainer.train()
    scores = [entry[f"eval_{metric}"] for entry in logs_with(trainer, f"eval_{metric}")]
    assert trainer.state.best_metric == (min if "loss" in metric else max)(scores)


def test_a_plateau_schedule_follows_the_direction_of_its_metric(tmp_path):
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", "max_steps": 1}
    trainer = trainer_for(tmp_path, records(2), records(10), **options)
    trainer.train()
    assert (trainer.args.metric_for_best_model, trainer.lr_scheduler.mode) == ("cider", "max")


def test_a_schedule_set_after_the_arguments_were_made_is_kept(tmp_path):
    args = MultiLossArguments(str(tmp_path), use_cpu=True).set_evaluate("steps", steps=7).set_save("no")
    model, processor = tiny()
    settled = MultiLossTrainer(model, args, None, records(2), records(2), processor).args
    assert (settled.eval_steps, settled.save_strategy) == (7, "no")


def test_mistakes_in_python_are_found_before_training(tmp_path):
    with pytest.raises(InputError, match='no metric is called "bleu"'):
        trainer_for(tmp_path, records(2), records(2), metric_for_best_model="bleu")
    with pytest.raises(InputError, match='Record 2: there is no image file "gone'):
        trainer_for(tmp_path, [*records(2), {"image": "gone.png", "captions": ["red"]}])
    model, processor = tiny()
    args, stale = MultiLossArguments(str(tmp_path), use_cpu=True), torch.optim.AdamW(model.parameters())
    with pytest.raises(InputError, match="The optimizer lacks"):
        MultiLossTrainer(model, args, processing_class=processor, optimizers=(stale, None))


def test_a_dataset_may_make_its_records_in_a_transform(tmp_path):
    made = records(3)
    table = Dataset.from_dict({"image": [0, 1, 2]}).with_transform(
        lambda rows: {key: [made[row][key] for row in rows["image"]] for key in ("image", "captions")}
    )
    losses = [trainer_for(tmp_path, data, max_steps=1).train().training_loss for data in (table, made)]
    assert losses[0] == losses[1]


def test_evaluation_does_not_depend_on_its_batch_size(tmp_path):
    found = []
    for size in (3, 50):
        trainer = trainer_for(tmp_path, per_device_eval_batch_size=size)
        output = trainer.predict(records(37))
        timeless = {name: value for name, value in output.metrics.items() if "loss" in name or "bleu" in name}
        found.append((output.predictions, timeless))
    assert found[0][0] == found[1][0]
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-5)


def test_generation_settings_are_saved_and_cover_the_training_captions(tmp_path):
    long = [records(1)[0] | {"captions": ["red " * 50]}]
    trainer_for(tmp_path, long, max_new_tokens=None, num_beams=2, repetition_penalty=1.3).save_model()
    saved = MultiLossBlip.from_pretrained(tmp_path).generation_config
    assert (saved.max_new_tokens, saved.num_beams, saved.repetition_penalty) == (51, 2, 1.3)

    with pytest.raises(InputError, match="has 72 tokens, but the model takes at most 64"):
        trainer_for(tmp_path, [long[0] | {"captions": ["red " * 70]}])


def test_weights_stored_in_half_precision_train_in_fp32(tmp_path):
    model, processor = tiny()
    trainer = trainer_for(tmp_path, records(4), start=(model.half(), processor), bf16=True, max_steps=2)
    trainer.train()
    assert all(weight.dtype == torch.float32 and weight.isfinite().all() for weight in model.parameters())


def test_the_trainer_imports_without_the_optional_libraries():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['datasets', 'evaluate', 'deepspeed']))"
    code = f"{blocked}; from hf_multiloss import MultiLossBlip, MultiLossTrainer, MatchingLoss, Predictor"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *(
            (Trainer, name)
            for name in vars(MultiLossTrainer)
            if name[0] == "_" != name[1] and name in vars(Trainer)
        ),
        (Trainer, "_get_output_dir"),
        (PreTrainedModel, "_init_weights"),
        (PreTrainedModel, "_tied_weights_keys"),
    ],
)
def test_a_renamed_private_name_fails_at_start_up(tmp_path, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"relies on transformers.*{name}"):
        trainer_for(tmp_path, records(2))

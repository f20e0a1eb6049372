"""The monitor, balancing, schedules and normalising. `tests/distributed` repeats them in other set-ups."""

import copy
import json
import re
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss import ContrastiveLoss, ImageTextCollator, InputError, LanguageModelingLoss, Loss
from hf_multiloss.common.keys import stable_key
from hf_multiloss.objective.step import Step
from hf_multiloss.training.weights import sketch
from hf_multiloss.training.weights.monitor import is_due
from recipes import caption
from tests.tiny import (
    gradients,
    labelled,
    questions,
    records,
    shaken,
    three_losses,
    tiny,
    tiny_dual,
    trainer_for,
)

ONE_STEP = {"max_steps": 1, "augment": False, "head_warmup_steps": 0, "warmup_steps": 0}
ONE_STEP |= {"head_fit_images": 0, "compared_texts_per_image": 0}  # as a plain call of the model


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def first_step_of(trainer):
    """A copy of the model, and its output on the batch and negatives of the trainer's first step."""
    model, order = copy.deepcopy(trainer.model).train(), trainer.get_train_dataloader().step_sampler
    step = [trainer.train_dataset[draw.record] for batch in order for draw in batch]
    batch = ImageTextCollator(trainer.processing_class)(step)
    model.losses.start_step(model)
    return model, model(**batch, place=Step([batch], stable_key(trainer.args.seed, 0)).places[0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4,
            "activation_checkpointing": True,
        },
        {"use_peft": True},
        {"freeze_vision": True},
        {"losses": "vqa"},
        {"losses": "retrieval", "itc_alpha": 0.4},
    ],
    ids=str,
)
def test_logged_norms_and_cosines_are_those_of_separate_backward_passes(tmp_path, options):
    data = questions(8) if options.get("losses") == "vqa" else records(8)
    trainer = trainer_for(tmp_path, data, **ONE_STEP, **options)
    shaken(trainer.model)  # or an adapter's first half has no gradient
    model, output = first_step_of(trainer)
    each = {}
    for name, value in output.losses.items():
        model.zero_grad()
        (model.losses[name].weight * value).backward(retain_graph=True)
        each[name] = gradients(model)
    shared = {weight for one, other in combinations(each.values(), 2) for weight in one.keys() & other.keys()}
    sizes = {name: weight.shape for name, weight in model.named_parameters() if name in shared}
    flat = {
        name: torch.cat([found.get(weight, torch.zeros(size)).flatten() for weight, size in sizes.items()])
        for name, found in each.items()
    }

    trainer.train()

    [logs] = logs_of(trainer)
    for name, vector in flat.items():
        assert logs[f"grad_norm_{name}"] == pytest.approx(vector.norm().item(), rel=1e-4)
    for one, other in combinations(flat, 2):
        cosine = F.cosine_similarity(flat[one], flat[other], dim=0).item()
        assert logs[f"cosine_{one}_vs_{other}"] == pytest.approx(cosine, abs=1e-4)


def test_a_sketch_of_a_longer_gradient_keeps_its_inner_products(monkeypatch):
    monkeypatch.setattr(sketch, "SKETCH_SIZE", 2**16)
    torch.manual_seed(0)
    weights = [torch.empty(size) for size in [(700, 999), (5,), (2**18,), (300, 300)]]
    # With a mean, and heavy tails: folding without signs would go wrong on these.
    first = [1 + torch.randn_like(weight) ** 3 for weight in weights]
    second = [0.5 * one + torch.randn_like(one) for one in first]
    sketches = sketch.GradientSketches("ab", weights)
    for name, found in {"a": first, "b": [None, *second[1:]]}.items():
        sketches.add(name, found)
    sketches.add("b", [second[0], None, None, None])

    exact = torch.stack([torch.cat([one.flatten() for one in found]) for found in (first, second)]).double()
    torch.testing.assert_close(sketches.gram(), exact @ exact.T, rtol=0.02, atol=0)


@pytest.mark.parametrize("task", ["caption", "retrieval", "dual_encoder"])
def test_the_monitor_does_not_change_the_training(tmp_path, task):
    def train(monitor_steps):
        options = {"retrieval": {"itc_queue_size": 9}, "dual_encoder": {"freeze_batch_norm": False}}.get(
            task, {}
        )
        start = tiny_dual() if task == "dual_encoder" else tiny(dropout=0.1)
        options |= {"max_steps": 4, "monitor_steps": monitor_steps, "head_warmup_steps": 2}
        trainer = trainer_for(tmp_path, labelled(12), None, task, start, **options)
        trainer.train()
        return trainer.model.state_dict(), [name for name in logs_of(trainer)[-1] if "cosine" in name]

    (watched, cosines), (unwatched, none) = train(1), train(0)
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)
    assert (bool(cosines), none) == (True, [])


@pytest.mark.parametrize(("total", "count"), [(3, 3), (60, 4), (10_000, 100)])
def test_a_short_run_is_measured_a_few_times_and_a_long_one_rarely(tmp_path, total, count):
    args = trainer_for(tmp_path).args
    assert sum(is_due(step, total, args) for step in range(1, total + 1)) == count


def test_a_dominant_loss_is_warned_of_and_both_cures_work(shared, tmp_path, capsys):
    def run(name, *flags):
        caption.main(
            [
                f"--model_name_or_path={shared}/reference/captioner",
                f"--dataset_name={shared}/data/ucm-captions",
                f"--output_dir={tmp_path / name}",
                *[
                    "--max_steps=60",
                    "--head_warmup_steps=0",
                    "--max_eval_samples=2",
                    "--max_train_samples=480",
                ],
                *["--max_texts_per_image=1", "--use_cpu", "--write_report=false"],
                *flags,
            ]
        )
        history = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"]
        last = [entry for entry in history if "grad_norm_lm" in entry][-1]
        norms = [last[f"grad_norm_{name}"] for name in ("lm", "itc", "itm")]
        warned = re.findall(
            r"itm dominates: [\d.]+x the others; try --loss_weights (\S+)\n", capsys.readouterr().err
        )
        return 2 * max(norms) / (sum(norms) - max(norms)), warned

    lopsided = "--loss_weights=lm=1,itc=0.5,itm=250"
    ratio, [advice] = run("fixed", lopsided)
    assert ratio > 3
    for name, flags in {
        "balanced": [lopsided, "--loss_balancing=gradient"],
        "advised": [f"--loss_weights={advice}"],
    }.items():
        ratio, warned = run(name, *flags)
        assert ratio <= 3, name
        assert not warned


def test_two_losses_on_new_heads_are_not_blamed_or_turned_down_in_the_warm_up(tmp_path, capsys):
    losses = three_losses() | {"again": ContrastiveLoss(0.7)}
    trainer = trainer_for(tmp_path, records(8), None, losses, max_steps=4, loss_balancing="gradient")
    trainer.train()
    assert "dominates" not in capsys.readouterr().err
    assert logs_of(trainer)[-1]["weight_itc"] > 0.01


def test_balancing_does_not_undo_a_schedule(tmp_path):
    def last_weights(**options):
        options |= {"loss_balancing": "gradient", "max_steps": 4, "learning_rate": 0, "head_learning_rate": 0}
        trainer = trainer_for(tmp_path, records(8), head_warmup_steps=0, **options)
        trainer.train()
        return [logs_of(trainer)[-1][f"weight_{name}"] for name in ("lm", "itc", "itm")]

    lm, itc, itm = last_weights()
    assert last_weights(loss_schedule="itc=0.005@3") == pytest.approx([lm, itc / 100, itm], rel=1e-3)


class Counting(Loss):
    def __init__(self):
        super().__init__()
        self.run_state["passes"] = torch.tensor(10)

    def forward(self, features):
        self.run_state["passes"] += 1
        return features.mean(features.text_embeds[:, 0])


def test_a_users_run_state_starts_as_given_and_no_extra_pass_changes_it(tmp_path):
    losses = three_losses() | {"mine": Counting()}
    trainer_for(tmp_path, records(8), None, losses, max_steps=4, memory_limit_gb=9).train()
    assert losses["mine"].run_state["passes"] == 14


def test_uncertainty_weights_are_those_that_adam_learns_on_kendalls_objective(tmp_path):
    options = {"max_steps": 12, "logging_steps": 1, "loss_balancing": "uncertainty"}
    trainer = trainer_for(tmp_path, records(8), None, three_losses(), **options)
    trainer.train()

    names, given = ["lm", "itc", "itm"], torch.tensor([1, 0.7, 0.4])
    log_variances = torch.zeros(3, requires_grad=True)
    adam = torch.optim.Adam([log_variances], lr=0.01)
    for entry in logs_of(trainer):
        weights, losses = given / log_variances.exp(), torch.tensor([entry[f"loss_{name}"] for name in names])
        assert [entry[f"weight_{name}"] for name in names] == pytest.approx(weights.tolist(), rel=1e-4)
        assert entry["loss"] == pytest.approx((weights @ losses).item(), rel=1e-4)
        adam.zero_grad()
        (weights * losses + log_variances / 2).sum().backward()
        adam.step()


def test_weights_follow_their_schedule(tmp_path):
    schedule = "itm=0@0, itm=1@2, itm=0.5@4, itc=0@50%"
    trainer = trainer_for(tmp_path, records(8), max_steps=8, logging_steps=1, loss_schedule=schedule)
    trainer.train()
    assert [entry["weight_itm"] for entry in logs_of(trainer)] == [0, 0.5, 1, 0.75, 0.5, 0.5, 0.5, 0.5]
    assert [entry["weight_itc"] for entry in logs_of(trainer)] == [0.5, 0.375, 0.25, 0.125, 0, 0, 0, 0]
    last = logs_of(trainer)[-1]
    assert last["loss"] == pytest.approx(last["loss_lm"] + 0.5 * last["loss_itm"], rel=1e-4)


@pytest.mark.parametrize("rounds", [1, 4])
def test_normalising_scales_the_gradient_by_the_whole_steps_total_and_logs_the_true_loss(tmp_path, rounds):
    options = {"per_device_train_batch_size": 8 // rounds, "gradient_accumulation_steps": rounds}
    trainer = trainer_for(tmp_path, records(8), normalize_loss=True, **ONE_STEP, **options)
    model, output = first_step_of(trainer)
    (output.loss / output.loss.detach() * 0.1).backward()

    trainer.train()

    [logs], norm = logs_of(trainer), torch.nn.utils.get_total_norm(list(gradients(model).values()))
    assert (logs["loss"], logs["grad_norm"]) == pytest.approx((output.loss.item(), norm.item()), rel=1e-4)


def test_accuracies_count_the_right_rankings_and_rows(tmp_path):
    data = [
        {"image": one["image"], "image_id": n, "captions": ["red " * (n + 1)]}
        for n, one in enumerate(records(3))
    ]
    trainer = trainer_for(
        tmp_path, data, max_steps=60, learning_rate=3e-3, head_warmup_steps=0, augment=False
    )
    trainer.model.itm_head.weight.data.zero_()
    trainer.model.itm_head.bias.data = torch.tensor([1.0, 0.0])
    trainer.model.text_proj.weight.data.mul_(0).add_(1e-3)
    untrained = trainer.evaluate(data)
    trainer.train()
    assert untrained["eval_itm_accuracy"] == pytest.approx(2 / 3)
    assert (untrained["eval_itc_accuracy"] < 1, logs_of(trainer)[-1]["itc_accuracy"]) == (True, 1)


def test_losses_that_share_no_weight_log_no_norms(tmp_path):
    trainer = trainer_for(
        tmp_path, labelled(8), None, "dual_encoder", tiny_dual(), freeze_vision=True, **ONE_STEP
    )
    trainer.train()
    assert not [name for name in logs_of(trainer)[0] if name.startswith("grad_norm_")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_balancing": "uncertainty", "normalize_loss": True}, "would undo"),
        ({"loss_balancing": "gradient", "monitor_steps": 0}, "needs the monitor"),
        ({"loss_balancing": "auto"}, "Choose from fixed, gradient, uncertainty"),
        ({"loss_schedule": "itm=1"}, "cannot read"),
        ({"loss_schedule": "itc=-1@3"}, "cannot read"),
        ({"loss_schedule": "itm=1@3"}, '"itm", which is not on'),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        trainer_for(tmp_path, losses={"lm": LanguageModelingLoss(), "itc": ContrastiveLoss()}, **options)

"""New heads are solved for, and follow the towers. `tests/distributed` repeats that in other set-ups."""

import copy
import math
import statistics

import pytest
import torch
from transformers import BlipForImageTextRetrieval, TrainerCallback

from hf_multiloss import ConceptAlignmentLoss, ContrastiveLoss, InputError, MultiLossBlip
from hf_multiloss.training.heads import solver
from tests.tiny import Stream, described, records, shaken, tiny, tiny_dual, trainer_for

TRAIN, VALIDATION = described(128), described(60, seed=1)
STILL = {"max_steps": 1, "learning_rate": 0, "head_learning_rate": 0, "augment": False}


def scores(folder, train=TRAIN, losses="retrieval", start=None, **options):
    trainer = trainer_for(folder, train, None, losses, start, **options)
    trainer.train()
    trainer.args.rerank_top_k = 0
    return {name[5:]: value for name, value in trainer.evaluate(VALIDATION).items()}


@pytest.mark.parametrize(
    ("train", "options"),
    [(TRAIN, {}), (TRAIN[:16], {}), (Stream(TRAIN), {}), (TRAIN, {"use_peft": True})],
    ids=["plain", "16 images", "stream", "LoRA"],
)
def test_projections_work_before_any_weight_has_trained(tmp_path, train, options):
    assert scores(tmp_path, train, **STILL, **options)["itc_auroc"] > 0.68
    assert scores(tmp_path, train, head_fit_images=0, **STILL, **options)["itc_auroc"] < 0.6


def test_the_classifier_works_before_any_weight_has_trained(tmp_path):
    solved, drawn = (
        scores(tmp_path, TRAIN, "dual_encoder", tiny_dual(), head_fit_images=images, **STILL)
        for images in (128, 0)
    )
    assert solved["accuracy"] > solved["chance_accuracy"] + 0.15  # a tiny random backbone shows little
    assert drawn["accuracy"] <= drawn["chance_accuracy"]


def test_itm_finds_what_the_encoder_knows_and_the_result_is_a_stock_checkpoint(tmp_path, capsys):
    train, validation = ([one | {"captions": [one["label"]]} for one in data] for data in (TRAIN, VALIDATION))
    trainer = trainer_for(tmp_path, train, None, "retrieval", rerank_top_k=0, **STILL)
    model, known = trainer.model, trainer.data_collator(train + validation)
    images, plain = model.image_states(known["pixel_values"]).flatten(1), model.match_states

    def knowing(encoded, ids, mask, rows, *chunks):
        """A tiny encoder knows nothing, so a faint sign of each match is planted in its states."""
        colours = known["input_ids"][torch.cdist(encoded.states.flatten(1), images).argmin(1), 1]
        states = plain(encoded, ids, mask, rows, *chunks)
        return states + 0.05 * (colours[rows] == ids[:, 1])[:, None] * torch.arange(32).sin()

    model.match_states = knowing
    model.itm_head.weight.data.zero_()

    trainer.train()
    trainer.save_model()

    assert trainer.evaluate(validation)["eval_itm_auroc"] > 0.95
    assert "Solved for vision_proj, text_proj, itm_head on 64 images." in capsys.readouterr().out
    stock, report = BlipForImageTextRetrieval.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert torch.equal(stock.itm_head.weight, model.itm_head.weight)


class Drift(TrainerCallback):
    def on_step_begin(self, *_, model, **__):
        shaken(model.text_encoder, 0.1)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 3


@pytest.mark.parametrize("steps", [3, 50], ids=["to the end", "stopped by a callback"])
def test_projections_follow_an_encoder_that_moves(tmp_path, monkeypatch, steps):
    def auroc():
        trainer = trainer_for(
            tmp_path, TRAIN, None, "retrieval", rerank_top_k=0, **STILL | {"max_steps": steps}
        )
        trainer.add_callback(Drift)
        trainer.train()
        return trainer.evaluate(VALIDATION)["eval_itc_auroc"]

    following = auroc()
    monkeypatch.setattr(solver.HeadSolver, "_solve_again", lambda *_, **__: None)
    assert following > auroc() + 0.1


def test_no_second_solve_moves_the_space_that_another_loss_has_learned(tmp_path):
    data = [one | {"concepts": [one["label"]]} for one in TRAIN]
    losses = {"itc": ContrastiveLoss(), "concepts": ConceptAlignmentLoss()}
    trainer, seen = trainer_for(tmp_path, data, None, losses, **STILL | {"max_steps": 12}), []

    class Note(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            seen.append(model.text_proj.weight.clone())

    trainer.add_callback(Note)
    trainer.train()
    assert torch.equal(trainer.model.text_proj.weight, seen[0])


def test_heads_that_the_checkpoint_has_are_left_alone(tmp_path, capsys):
    trainer_for(tmp_path / "start", losses="retrieval").save_model()
    model = MultiLossBlip.from_pretrained(tmp_path / "start")
    before = copy.deepcopy(model.state_dict())
    trainer_for(tmp_path / "out", TRAIN, None, "retrieval", (model, tiny()[1]), **STILL).train()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "builds" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "kept"), [({"temperature": 0.3}, 0.3), ({"learn_temperature": False}, 0.07)]
)
def test_a_temperature_that_is_given_or_fixed_stays(tmp_path, options, kept):
    trainer = trainer_for(tmp_path, TRAIN, None, "retrieval", **STILL, **options)
    trainer.train()
    assert trainer.model.losses["itc"].temperature().item() == pytest.approx(kept)


@pytest.mark.parametrize(
    "train",
    [
        TRAIN[:3],
        [one | {"captions": ["red"]} for one in TRAIN],
        [one | {"image": TRAIN[0]["image"]} for one in TRAIN],
    ],
    ids=["three images", "one caption", "one image"],
)
def test_data_that_settles_nothing_leaves_the_heads_random_and_says_so(tmp_path, capsys, train):
    trainer = trainer_for(tmp_path, train, max_steps=2)
    trainer.train()
    said = capsys.readouterr().out
    assert "The checkpoint lacks text_encoder, vision_proj, text_proj, itm_head, so this run builds" in said
    assert "Starting from random weights: vision_proj, text_proj, itm_head." in said
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_frozen_tower_encodes_no_image_for_the_heads_alone(tmp_path):
    def encoded(**options):
        trainer, counts = trainer_for(tmp_path, TRAIN, freeze_vision=True, max_steps=20, **options), []
        trainer.model.vision_model.register_forward_hook(lambda _, __, output: counts.append(len(output)))
        trainer.train()
        return sum(counts)

    assert encoded() == encoded(loss_weights="lm=1")


def test_a_run_resumes_onto_the_model_of_its_own_checkpoint(tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = trainer_for(tmp_path / "whole", TRAIN, **options)
    whole.train()
    checkpoint = tmp_path / "whole/checkpoint-2"
    start = MultiLossBlip.from_pretrained(checkpoint), whole.processing_class
    resumed = trainer_for(tmp_path / "resumed", TRAIN, start=start, **options)
    resumed.train(str(checkpoint))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_sample_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="at most 8,192"):
        trainer_for(tmp_path, head_fit_images=8193)


@pytest.mark.parametrize("losses", ["caption", "retrieval"])
def test_by_default_weights_behind_new_heads_move_a_tenth_as_far(tmp_path, losses):
    def moved(**options):
        trainer = trainer_for(tmp_path, TRAIN, None, losses, max_steps=1, warmup_steps=0, **options)
        weight = trainer.model.text_encoder.layers[0].attention.output.dense.weight
        before = weight.clone()
        trainer.train()
        return (weight - before).abs().median().item()

    # Adam's first step is its rate, whatever the gradient's size.
    assert moved(head_warmup_steps=0) == pytest.approx(1e-4, rel=0.1)
    assert moved() == pytest.approx(1e-5, rel=0.1)
    assert moved(learning_rate=1e-3) == pytest.approx(1e-4 if losses == "caption" else 1e-3, rel=0.1)


def test_with_a_fast_teacher_itc_falls_where_the_plain_queue_collapses(tmp_path):
    def start_and_end(losses, **options):
        options |= {"max_steps": 200, "logging_steps": 20, "learning_rate": 1e-3, "monitor_steps": 0}
        trainer = trainer_for(tmp_path, records(64), None, losses, **options)
        trainer.train()
        curve = [entry["loss_itc"] for entry in trainer.state.log_history if "loss_itc" in entry]
        return statistics.mean(curve[2:4]), statistics.mean(curve[-2:])  # from when the queue is full

    start, end = start_and_end("retrieval", itc_momentum=0.9, itc_queue_size=16)
    plain = {"itc": ContrastiveLoss(momentum=0.9, queue_size=16)}
    as_the_authors = {"compared_texts_per_image": 1, "head_fit_images": 0}
    chance = math.log(8 + 16)
    assert end < 0.9 * start
    assert end < chance - 0.1 < start_and_end(plain, **as_the_authors)[1]
    assert (
        start_and_end("retrieval", itc_momentum=0.9, itc_queue_size=16, head_fit_images=0)[1] < chance - 0.1
    )


def test_a_solve_fills_the_queue_so_that_the_first_step_has_all_its_negatives(tmp_path):
    itc = ContrastiveLoss(temperature=100.0, learn_temperature=False, queue_size=40)
    trainer = trainer_for(tmp_path, TRAIN, None, {"itc": itc}, compared_texts_per_image=1, **STILL)
    trainer.train()

    loss = trainer.state.log_history[0]["loss_itc"]
    assert loss == pytest.approx(math.log(8 + 40), abs=0.02)  # so high a temperature makes all alike
    queue, batch = trainer.model.losses.run_state, trainer.data_collator(TRAIN)
    pairs = zip(
        batch["image_keys"][batch["image_of_text"]].tolist(), batch["text_keys"].tolist(), strict=True
    )
    held = zip(*(queue[f"itc.queue.{side}.keys"].tolist() for side in ("images", "texts")), strict=True)
    assert set(held) < set(pairs)

import pytest
import torch
import torch.nn.functional as F
from transformers import TrainerCallback

from hf_multiloss import ContrastiveLoss, Features, ImageTextCollator, LanguageModelingLoss
from hf_multiloss.common.keys import stable_key
from hf_multiloss.objective.step import Step
from tests.tiny import gradients, records, three_losses, tiny, trainer_for

ONE_STEP = {
    "max_steps": 1,
    "max_grad_norm": 0,
    "head_fit_images": 0,
    "head_warmup_steps": 0,
    "learning_rate": 0,
    "head_learning_rate": 0,
}
THREE_ROUNDS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}


def gradient_of_first_step(trainer):
    class Note(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            self.found = gradients(model)

    trainer.add_callback(note := Note())
    trainer.train()
    return note.found


@pytest.mark.parametrize("checkpointing", [False, True])
def test_with_dropout_the_gradient_is_that_of_one_graph_over_the_micro_batches(tmp_path, checkpointing):
    options = {"start": tiny(dropout=0.3), "gradient_checkpointing": checkpointing} | ONE_STEP | THREE_ROUNDS
    trainer = trainer_for(tmp_path, records(6), losses=three_losses(), **options)
    model, batches = trainer.model.train(), list(trainer.get_train_dataloader())
    losses, step = model.losses.active, Step(batches, stable_key(trainer.args.seed, 0))
    parts = [Features(model, batch, place, losses) for batch, place in zip(batches, step.places, strict=True)]
    total = 0
    for part in parts:  # asked for in another order than the trainer's first pass does
        total += losses["lm"](part)
    texts = [part.text_embeds for part in parts]
    images = [part.image_embeds[part.image_of_text] for part in parts]
    logits = torch.cat(images) @ torch.cat(texts).T / losses["itc"].temperature()
    for scores, positives in ((logits, step.positives), (logits.T, step.positives.T)):
        total += 0.7 / 2 * F.cross_entropy(scores, positives / positives.sum(1, keepdim=True))
    step.share("images", images)
    step.share("texts", texts)
    (total + 0.4 * sum(losses["itm"](part) for part in parts)).backward()
    expected = gradients(model)
    without_dropout = Features(model.eval(), batches[0], step.places[0], losses).text_embeds

    assert not torch.allclose(without_dropout, texts[0], atol=0.01)
    torch.testing.assert_close(gradient_of_first_step(trainer), expected, rtol=1e-4, atol=1e-5)


def test_inexact_accumulation_has_no_first_pass_and_compares_within_a_micro_batch(tmp_path):
    losses = {"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0.7)}
    trainer = trainer_for(
        tmp_path,
        records(6),
        None,
        losses,
        exact_accumulation=False,
        monitor_steps=0,
        **ONE_STEP,
        **THREE_ROUNDS,
    )
    model, batches = trainer.model, list(trainer.get_train_dataloader())
    pairs = torch.tensor([len(batch["input_ids"]) for batch in batches])
    tokens = torch.stack([batch["attention_mask"][:, 1:].sum() for batch in batches])
    for batch, pair_share, token_share in zip(
        batches, pairs / pairs.sum(), tokens / tokens.sum(), strict=True
    ):
        alone = model(**batch).losses
        (token_share * alone["lm"] + 0.7 * pair_share * alone["itc"]).backward()
    expected, passes = gradients(model), []
    model.vision_model.register_forward_hook(lambda *_: passes.append(1))

    torch.testing.assert_close(gradient_of_first_step(trainer), expected, rtol=1e-4, atol=1e-5)
    assert len(passes) == 3


@pytest.mark.parametrize(("weights", "rounds", "passes"), [("lm=1", 3, 3), ("itc=1", 1, 1), ("itc=1", 3, 6)])
def test_a_first_pass_runs_only_when_a_loss_needs_it(tmp_path, weights, rounds, passes):
    options = ONE_STEP | THREE_ROUNDS | {"gradient_accumulation_steps": rounds, "loss_weights": weights}
    trainer, seen = trainer_for(tmp_path, records(6), **options), []
    trainer.model.vision_model.register_forward_hook(lambda *_: seen.append(1))
    trainer.train()
    assert len(seen) == passes


def test_a_cap_on_texts_draws_different_ones_in_training_and_none_in_evaluation():
    collate = ImageTextCollator(tiny()[1], max_texts_per_image=2)
    record = records(1)[0] | {"captions": ["red", "blue", "green", "white"]}
    draws = [collate([record | {"augmentation_seed": seed}])["text_keys"].tolist() for seed in range(20)]
    assert {len(set(draw)) for draw in draws} == {2}
    assert {key for draw in draws for key in draw} == set(collate([record])["text_keys"].tolist())

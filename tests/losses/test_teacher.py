"""The momentum teacher, the queue and the sigmoid loss, against plain loops over pairs."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss import ContrastiveLoss, ImageTextCollator, InputError, SigmoidLoss
from tests.tiny import records, shaken, tiny, trainer_for


def embed(model, batch):
    images = model.project_images(model.encode_images(batch["pixel_values"]))[batch["image_of_text"]]
    texts = model.project_texts(batch["input_ids"], batch["attention_mask"].bool())
    return F.normalize(images), F.normalize(texts)


def pairs_of(step):
    return [(record["image"].tobytes(), caption) for record in step for caption in record["captions"]]


@pytest.mark.parametrize("size", [0, 1, 9, 1000])
def test_steps_follow_a_moving_average_teacher_and_a_queue_of_any_length(size):
    model, processor = tiny()
    loss = ContrastiveLoss(temperature=0.2, momentum=0.6, queue_size=size, alpha=0.4, alpha_warmup_steps=2)
    model.train().set_losses({"itc": loss})
    teacher, data, queue = copy.deepcopy(model), records(9), []

    for number, start in enumerate([0, 2, 5, 1]):  # the steps overlap, so the queue holds positives
        step = data[start : start + 4]
        batch = ImageTextCollator(processor)(step)
        for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            average.data = 0.6 * average.data + 0.4 * weight.data
        pairs, student, taught = pairs_of(step), embed(model, batch), embed(teacher, batch)
        known = [*zip(pairs, *taught, strict=True), *queue]
        held, alpha = {pair for pair, _, _ in known}, 0.4 * min(1, number / 2)
        positives = (
            [[(image, text) in held for (_, text), _, _ in known] for image, _ in pairs],
            [[(image, text) in held for (image, _), _, _ in known] for _, text in pairs],
        )
        expected = 0
        for side, hard in enumerate(torch.tensor(positives)):
            others = torch.stack([entry[2 - side] for entry in known]).T / loss.temperature()
            targets = alpha * (taught[side] @ others).softmax(1) + (1 - alpha) * hard / hard.sum(1, True)
            expected -= (targets * (student[side] @ others).log_softmax(1)).sum(1).mean() / 2
        queue = known[:size]

        torch.testing.assert_close(model(**batch).loss, expected)
        for part in ("vision_model", "text_encoder", "vision_proj", "text_proj"):
            shaken(getattr(model, part))


def test_evaluation_leaves_the_queue_alone_and_gives_the_plain_loss():
    model, processor = tiny()
    batch = ImageTextCollator(processor)(records(4))
    model.set_losses({"itc": ContrastiveLoss(queue_size=50, alpha=0.4), "plain": ContrastiveLoss()})
    model.train()(**batch)

    losses = model.eval()(**batch).losses

    assert losses["itc"] == losses["plain"]
    assert len(model.losses.run_state["itc.queue.texts"]) == len(batch["input_ids"])


def test_an_overflow_never_enters_the_queue():
    model, processor = tiny()
    batch = ImageTextCollator(processor)(records(4))
    model.train().set_losses({"itc": ContrastiveLoss(queue_size=50)})
    assert model(**batch | {"pixel_values": batch["pixel_values"] * math.inf}).loss.isnan()
    assert model(**batch).loss.isfinite()


def test_checkpoints_hold_the_teacher_and_the_model_does_not(tmp_path):
    options = {"max_steps": 2, "save_strategy": "steps", "itc_queue_size": 5, "freeze_vision": True}
    trainer = trainer_for(tmp_path, records(8), None, "retrieval", memory_limit_gb=50, **options)
    assert trainer.model.losses.run_state == {}  # the memory probe has left nothing behind
    trainer.train()
    trainer.save_model()

    with pytest.raises(InputError, match="the queue_size of itc = 5, not 0"):
        trainer_for(tmp_path, records(8), None, "retrieval", **options | {"itc_queue_size": 0}).train(True)
    state = (tmp_path / "checkpoint-2/loss_state.safetensors").read_bytes()
    assert b"teacher.text_proj.weight" in state
    assert b"teacher.vision_model" not in state
    assert not [file for file in tmp_path.glob("*.*") if b"teacher" in file.read_bytes()]


@pytest.mark.parametrize("options", [{"queue_size": -1}, {"alpha": 1.5}, {"momentum": 1.0}])
def test_a_teacher_option_out_of_range_is_refused(options):
    with pytest.raises(InputError):
        ContrastiveLoss(**options)


def test_the_sigmoid_loss_is_that_of_the_paper_with_repeats_as_positives():
    model, processor = tiny()
    model.set_losses({"sigmoid": SigmoidLoss()})
    step = records(6)
    batch, pairs = ImageTextCollator(processor)(step), pairs_of(step)
    images, texts = (rows.detach() for rows in embed(model, batch))

    expected = sum(
        math.log1p(math.exp((-1 if (image, text) in pairs else 1) * (10 * images[i] @ texts[j] - 10)))
        for i, (image, _) in enumerate(pairs)
        for j, (_, text) in enumerate(pairs)
    )
    assert model(**batch).loss.item() == pytest.approx(expected / len(pairs), rel=1e-5)

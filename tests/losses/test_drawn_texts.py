"""A step may compare a draw of each image's texts, while the decoder learns them all."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss import ImageTextCollator
from hf_multiloss.objective.step import Step
from tests.losses.test_teacher import embed, pairs_of
from tests.tiny import questions, records, three_losses, tiny, trainer_for


def output_of(model, batch, seed=0, texts=None):
    step = Step([batch], seed, texts_per_image=texts)
    return model(**batch, place=step.places[0]), step


@pytest.mark.parametrize("seed", range(4))
def test_itc_ranks_the_drawn_pairs_and_texts_left_out_still_count_as_positives(seed):
    model, processor = tiny()
    model.set_losses(three_losses())
    data = records(10)
    data[1]["captions"] += data[0]["captions"]
    data[2]["captions"] = data[0]["captions"] * 2
    batch, pairs = ImageTextCollator(processor)(data), pairs_of(data)

    output, step = output_of(model, batch, seed, texts=1)

    rows = step.text_rows.tolist()
    assert batch["image_of_text"][rows].tolist() == list(range(10))
    images, texts = (side[rows] for side in embed(model, batch))
    positives = torch.tensor([[(pairs[i][0], pairs[j][1]) in pairs for j in rows] for i in rows])
    scores, targets = images @ texts.T / 0.07, positives.float()
    ways = [(scores, targets), (scores.T, targets.T)]
    expected = sum(F.cross_entropy(one, F.normalize(wanted, p=1)) for one, wanted in ways) / 2
    torch.testing.assert_close(output.losses["itc"], expected)
    assert torch.equal(step.positives, positives)


@pytest.mark.parametrize(("task", "data"), [("caption", records(6)), ("vqa", questions(6))])
def test_the_draw_leaves_lm_as_it_is(task, data):
    model, processor = tiny()
    model.set_losses(three_losses(), task)
    batch = ImageTextCollator(processor)(data)
    drawn, whole = (output_of(model, batch, texts=texts)[0].losses for texts in (1, None))
    assert drawn["lm"] == whole["lm"]
    assert drawn["itc"] != whole["itc"]


def test_each_text_is_drawn_as_often():
    batch = ImageTextCollator(tiny()[1])([records(1)[0] | {"captions": ["red", "blue", "green"]}])
    counts = Counter(int(Step([batch], seed, texts_per_image=1).text_rows) for seed in range(600))
    assert [counts[row] for row in range(3)] == pytest.approx([200] * 3, abs=40)


@pytest.mark.parametrize(
    ("losses", "options", "most"),
    [
        ("caption", {}, 1),
        ("caption", {"compared_texts_per_image": 0}, 3),
        (three_losses(), {}, 3),
        (three_losses(), {"compared_texts_per_image": 2}, 2),
    ],
)
def test_presets_draw_one_text_and_your_own_losses_get_all(tmp_path, losses, options, most):
    data, counts = records(8), []
    trainer = trainer_for(tmp_path, data, None, losses, max_steps=1, monitor_steps=0, **options)
    trainer.model.text_proj.register_forward_hook(lambda _, __, output: counts.append(len(output)))
    trainer.train()
    assert counts == [sum(min(most, len(one["captions"])) for one in data)]

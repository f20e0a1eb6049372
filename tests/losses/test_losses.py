import math
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss import (
    ContrastiveLoss,
    ImageTextCollator,
    InputError,
    LanguageModelingLoss,
    Loss,
    MatchingLoss,
)
from hf_multiloss.losses.matching import draw_negatives
from tests.tiny import gradients, records, three_losses, tiny


class Peek(Loss):
    def forward(self, features):
        self.images, self.texts = features.image_embeds, features.text_embeds
        return features.mean(self.texts[:, 0])


def distinct_pairs(count):
    return [
        record | {"captions": ["red " * (n + 1)], "image_id": n} for n, record in enumerate(records(count))
    ]


@pytest.mark.parametrize("direction", ["both", "image_to_text", "text_to_image"])
def test_contrastive_options_give_plain_cross_entropy(direction):
    model, processor = tiny()
    peek = Peek()
    loss = ContrastiveLoss(temperature=0.2, label_smoothing=0.1, direction=direction)
    model.set_losses({"itc": loss, "peek": peek})

    value = model(**ImageTextCollator(processor)(distinct_pairs(4))).losses["itc"]

    logits = peek.images @ peek.texts.T / 0.2
    rows, columns = (F.cross_entropy(x, torch.arange(4), label_smoothing=0.1) for x in (logits, logits.T))
    expected = {"image_to_text": rows, "text_to_image": columns, "both": (rows + columns) / 2}
    torch.testing.assert_close(value, expected[direction])


def test_a_learned_temperature_is_clamped_and_can_come_back():
    loss = ContrastiveLoss()
    for wanted, expected in [(1e-6, 0.001), (0.1, 0.1), (30.0, 0.5)]:
        loss.temperature.log.data.fill_(math.log(wanted))
        assert loss.temperature().item() == pytest.approx(expected)
        assert torch.autograd.grad(loss.temperature(), loss.temperature.log)[0] > 0
    assert list(ContrastiveLoss(learn_temperature=False).parameters()) == []


def test_negatives_follow_the_softmax_and_are_never_positives():
    logits = torch.tensor([[500.0, 0.0, math.log(3), 400.0]]).expand(4000, 4)
    positives = torch.tensor([[True, False, False, True]]).expand(4000, 4)

    _, drawn = draw_negatives(logits, positives, torch.Generator().manual_seed(0))

    assert (drawn.bincount(minlength=4) / 4000).tolist() == pytest.approx([0, 0.25, 0.75, 0], abs=0.02)
    assert set(drawn.tolist()) == {1, 2}


def test_a_pair_with_no_negative_gives_only_its_positive_row():
    model, processor = tiny()
    model.set_losses({"itm": MatchingLoss(), "itc": ContrastiveLoss()})
    torch.nn.init.zeros_(model.itm_head.weight)
    model.itm_head.bias.data = torch.tensor([0.2, 0.8]).log()
    first, second = (record["image"] for record in records(2))
    # "red" is held for both images, and the first image holds both texts: only (second, "blue") is negative.
    pairs = [{"image": first, "captions": ["red", "blue"]}, {"image": second, "captions": ["red"]}]

    value = model(**ImageTextCollator(processor)(pairs)).losses["itm"]

    assert value.item() == pytest.approx(-(3 * math.log(0.8) + 2 * math.log(0.2)) / 5)


def test_the_order_of_the_losses_does_not_change_the_gradient():
    class PullsTextsOnly(Loss):
        def forward(self, features):
            with torch.no_grad():
                target = features.image_embeds
                assert not (target.requires_grad or features.next_tokens.logits.requires_grad)
                features.matches(torch.tensor([0]), torch.tensor([0]))
            return features.mean((target[features.image_of_text] * features.text_embeds).sum(-1))

    model, processor = tiny()
    batch, losses, found = ImageTextCollator(processor)(records(4)), three_losses(), []
    for order in permutations([*losses.items(), ("mine", PullsTextsOnly())]):
        model.set_losses(dict(order))
        model.zero_grad()
        torch.manual_seed(0)
        model(**batch).loss.backward()
        found.append(gradients(model))
        torch.testing.assert_close(found[-1], found[0], rtol=1e-4, atol=1e-5)
    assert set(found[0]) == set(dict(model.named_parameters()))


def test_the_total_is_the_weighted_sum():
    model, processor = tiny()
    model.set_losses(three_losses())
    output = model(**ImageTextCollator(processor)(records(4)))
    lm, itc, itm = output.losses.values()
    torch.testing.assert_close(output.loss, lm + 0.7 * itc + 0.4 * itm)


def test_a_loss_with_weight_zero_builds_nothing_and_never_runs():
    class Explodes(Loss):
        def forward(self, features):
            raise AssertionError

    model, processor = tiny()
    before = set(model.state_dict())
    model.set_losses({"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0), "boom": Explodes(0)})

    assert list(model(**ImageTextCollator(processor)(records(2))).losses) == ["lm"]
    assert set(model.state_dict()) == before


def test_images_are_encoded_and_projected_once_and_padding_is_never_computed():
    model, processor = tiny()
    model.set_losses(three_losses())
    batch = ImageTextCollator(processor, prompt="there is")(records(5))
    watched = {
        "vision": model.vision_model,
        "image keys": model.text_decoder.bert.layers[0].crossattention.self["key"],
        "vocabulary": model.text_decoder.cls["predictions"],
        "first encoder layer": model.text_encoder.layers[0].attention.output,
        "last encoder layer": model.text_encoder.layers[-1].attention.output,
    }
    rows = {name: [] for name in watched}
    for name, module in watched.items():
        module.register_forward_hook(lambda _, inputs, __, name=name: rows[name].append(len(inputs[0])))

    model(**batch)

    texts, tokens = len(batch["input_ids"]), batch["attention_mask"].sum()
    assert rows["vision"] == [5]
    assert rows["image keys"] == [5 * (1 + 3 * 3)]
    beginnings = {
        (image, *caption.split()[:words])
        for image, record in enumerate(records(5))
        for caption in record["captions"]
        for words in range(10)
    }
    assert rows["vocabulary"] == [len(beginnings)]
    assert rows["first encoder layer"][0] == tokens
    assert rows["last encoder layer"][0] == texts


def test_checkpointing_leaves_the_gradient_as_it_is_under_dropout():
    found = []
    for checkpointing in (False, True):
        model, processor = tiny()
        model.set_losses(three_losses())
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.2
        if checkpointing:
            model.activation_checkpointing_enable()
        model.train()(**ImageTextCollator(processor)(records(5))).loss.backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found)


def test_a_loss_must_declare_that_it_looks_across_the_step():
    class Undeclared(Loss):
        def forward(self, features):
            return features.step_text_embeds.mean()

    model, processor = tiny()
    model.set_losses({"mine": Undeclared()})
    with pytest.raises(TypeError, match="whole_step = True"):
        model(**ImageTextCollator(processor)(records(2)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"lm": LanguageModelingLoss(-1)}, "weight -1"),
        (lambda: {"lm": LanguageModelingLoss(math.nan)}, "weight nan"),
        (lambda: {"lm": LanguageModelingLoss(0)}, "Every loss has weight 0"),
        (lambda: {"lm": 1.0}, "not an instance of Loss"),
        (lambda: {"train": LanguageModelingLoss()}, "cannot name a loss"),
        (lambda: {"itc": ContrastiveLoss(temperature=0)}, "temperature is 0"),
        (lambda: {"itc": ContrastiveLoss(direction="up")}, '"up" is unknown'),
        (lambda: {"itm": MatchingLoss(label_smoothing=2)}, "label smoothing is 2"),
    ],
)
def test_bad_losses_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        tiny()[0].set_losses(make())

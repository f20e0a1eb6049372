import random

import pytest
import torch

from hf_multiloss import ImageTextCollator, InputError
from hf_multiloss.data.batches.samplers import StepSampler
from tests.tiny import records, tiny


def test_a_batch_has_a_row_per_image_and_is_padded_to_its_longest_text():
    _, processor = tiny()
    first, second = (record["image"] for record in records(2))
    pairs = [{"image": first, "captions": ["a red bar", "blue"]}, {"image": second, "captions": ["blue"]}]

    batch = ImageTextCollator(processor)(pairs)

    expected = processor([first, second], ["a red bar", "blue", "blue"], padding=True, return_tensors="pt")
    for name in ("pixel_values", "input_ids", "attention_mask"):
        assert torch.equal(batch[name], expected[name])
    assert batch["image_of_text"].tolist() == [0, 0, 1]


def test_only_a_seeded_record_is_augmented_and_the_seed_decides_how():
    _, processor = tiny()

    def pixels(augment, seed):
        record = records(1)[0] | {"augmentation_seed": seed}
        return ImageTextCollator(processor, augment=augment)([record])["pixel_values"]

    assert torch.equal(pixels(True, None), pixels(False, 1))
    assert torch.equal(pixels(True, 1), pixels(True, 1))
    assert not torch.equal(pixels(True, 1), pixels(True, 2))
    assert not torch.equal(pixels(True, 1), pixels(False, 1))


def test_a_marker_typed_in_a_caption_stays_text():
    _, processor = tiny()
    batch = ImageTextCollator(processor)([records(1)[0] | {"captions": ["red [SEP] bar"]}])
    assert batch["input_ids"][0].tolist().count(processor.tokenizer.sep_token_id) == 1


@pytest.mark.parametrize("captions", ["a cat", [], [None], None])
def test_a_malformed_record_is_refused(captions):
    with pytest.raises(InputError, match="A record looks like"):
        ImageTextCollator(tiny()[1])([{"image": "cat.jpg", "captions": captions}])


@pytest.mark.parametrize("seed", range(30))
def test_every_layout_draws_the_same_steps_and_each_record_once(seed):
    rng = random.Random(seed)
    count, size, processes, rounds = (rng.randint(1, most) for most in (60, 4, 4, 3))
    step = size * processes * rounds
    whole = list(StepSampler(count, step, step, seed=seed, epoch=2))
    samplers = [StepSampler(count, step, size, rank, processes, seed, epoch=2) for rank in range(processes)]

    dealt = zip(*samplers, strict=True)
    steps = [
        [draw for _ in range(rounds) for batch in next(dealt) for draw in batch if not draw.filler]
        for rounds in samplers[0].rounds_per_step()
    ]

    assert steps == whole
    assert sorted(draw.record for step in steps for draw in step) == list(range(count))

import pytest
from datasets import Dataset

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.splits import hold_out, sample, split_mentioned


def numbered(count):
    return Dataset.from_dict(
        {"image_id": list(map(str, range(count))), "image": [{"bytes": b"%d" % n} for n in range(count)]}
    )


def ids(records):
    return list(records["image_id"][:])


@pytest.mark.parametrize(
    ("images", "least", "most"), [(2, 1, 1), (9, 1, 4), (2000, 160, 240), (12_000, 1000, 1000)]
)
def test_a_tenth_is_held_out_within_limits_and_nothing_is_lost(images, least, most):
    train, validation = hold_out(numbered(images))
    assert least <= len(validation) <= most
    assert sorted(map(int, ids(train) + ids(validation))) == list(range(images))


@pytest.mark.parametrize("fewer", [3, 5, 8, 13, 40, 300])
def test_no_added_record_and_no_order_brings_a_training_image_into_validation(fewer):
    train, _ = hold_out(numbered(fewer))
    for more in (fewer, fewer + 1, 3 * fewer):
        assert set(ids(train)).isdisjoint(ids(hold_out(numbered(more).shuffle(more))[1]))


def test_copies_of_an_image_stay_together():
    copies = {
        "image_id": list(map(str, range(300))),
        "image": [{"bytes": b"%d" % (n % 60)} for n in range(300)],
    }
    train, validation = (
        {int(name) % 60 for name in ids(side)} for side in hold_out(Dataset.from_dict(copies))
    )
    assert validation and train.isdisjoint(validation)


@pytest.mark.parametrize("image_ids", [[], ["a"], ["a", "a"]])
def test_fewer_than_two_images_cannot_be_split(image_ids):
    with pytest.raises(InputError, match="Add images, or a validation split"):
        hold_out(Dataset.from_dict({"image_id": image_ids, "image": image_ids}))


def test_a_sample_is_seeded_and_drawn_from_the_whole():
    first, again, other = (ids(sample(numbered(1000), 50, seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 50
    assert 350 < sum(map(int, first)) / 50 < 650


@pytest.mark.parametrize("limit", [None, 3, 4])
def test_no_limit_or_a_large_one_keeps_all(limit):
    assert ids(sample(numbered(3), limit, seed=0)) == ["0", "1", "2"]


@pytest.mark.parametrize("limit", [0, -1])
def test_a_limit_below_one_is_refused(limit):
    with pytest.raises(InputError, match="1 or more"):
        sample(numbered(3), limit, seed=0)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("captions_val2017.json", "validation"),
        ("Train", "train"),
        ("latest.csv", None),
        ("train_val.csv", None),
    ],
)
def test_only_one_whole_word_names_a_split(name, split):
    assert split_mentioned(name) == split

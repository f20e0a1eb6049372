import pytest
from datasets import Dataset

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.splits import hold_out, sample, split_mentioned


def numbered(count):
    return Dataset.from_dict({"image_id": [str(number) for number in range(count)]})


def ids(records):
    return list(records["image_id"][:])


@pytest.mark.parametrize(("images", "held_out"), [(2, 1), (9, 1), (200, 20), (12_000, 1000)])
def test_a_tenth_is_held_out_within_limits_and_nothing_is_lost(images, held_out):
    train, validation = hold_out(numbered(images), seed=0)
    assert len(validation) == held_out
    assert sorted(map(int, ids(train) + ids(validation))) == list(range(images))


def test_the_seed_decides_what_is_held_out():
    first, again, other = (ids(hold_out(numbered(200), seed)[1]) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("column", ["image_id", "image"])
def test_records_of_one_image_stay_together(column):
    train, validation = hold_out(Dataset.from_dict({column: [f"{n % 20}.jpg" for n in range(100)]}), seed=0)
    assert len(validation) == 10
    assert set(train[column]).isdisjoint(validation[column])


@pytest.mark.parametrize("image_ids", [[], ["a"], ["a", "a"]])
def test_fewer_than_two_images_cannot_be_split(image_ids):
    with pytest.raises(InputError, match="Add images, or a validation split"):
        hold_out(Dataset.from_dict({"image_id": image_ids}), seed=0)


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

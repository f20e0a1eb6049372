import pytest
from datasets import Dataset, Image

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.load import load_image_text
from hf_multiloss.experiment.data import load_splits
from hf_multiloss.experiment.flags import parse_flags
from tests.data.reading import picture, shade_of, tar


def shard(shades, texts=None):
    files = {}
    for index, shade in enumerate(shades):
        files |= {f"{index}.png": picture(shade), f"{index}.txt": texts[index] if texts else f"text {index}"}
    return tar(files)


@pytest.fixture
def splits(tmp_path):
    def load(source, *flags):
        named = [
            f"--dataset_name={source}",
            f"--output_dir={tmp_path / 'out'}",
            "--streaming",
            "--max_steps=1",
        ]
        return load_splits(*parse_flags([*named, *flags]))

    return load


def shades(records):
    return list(map(shade_of, records))


def test_a_bad_row_comes_through_without_texts(make):
    root = make({"0.tar": shard([1, 2], ["", "x"]), "1.tar": "no archive" * 99, "2.tar": shard([3])}, "")
    records = list(load_image_text(root, streaming=True)["train"])
    assert [record["captions"] for record in records] == [[], ["x"], [], ["text 0"]]
    assert 'empty caption for "' in records[0]["problem"]
    assert "1.tar cannot be read" in records[2]["problem"]


@pytest.mark.parametrize("form", ["shards", "parquet"])
def test_held_out_images_never_train_and_keep_all_their_texts(make, splits, form):
    order = [shade for shade in range(40) for _ in range(2)] + list(range(40))
    root = make({"0.tar": shard(order[:80]), "1.tar": shard(order[80:])} if form == "shards" else {}, "a.jpg")
    if form == "parquet":
        table = Dataset.from_dict({"image": list(map(picture, order)), "text": ["x"] * len(order)})
        table.cast_column("image", Image()).to_parquet(root / "m.parquet")
    data = splits(root, "--max_eval_samples=30")
    held_out = shades(data["validation"])
    assert isinstance(data["validation"], list)
    assert [len(record["captions"]) for record in data["validation"]] == [3] * len(held_out) != []
    assert set(data["validation"][0]) == {"image", "captions", "image_id"}
    assert sorted(shades(data["train"])) == sorted(shade for shade in order if shade not in held_out)


def test_the_order_follows_the_seed_and_the_epoch_within_the_first_records(make, splits):
    root = make(
        {"train-0.tar": shard(range(15)), "train-1.tar": shard(range(15, 30)), "val.tar": shard([99])}, ""
    )
    first, again, other = (splits(root, "--max_train_samples=20", f"--seed={n}")["train"] for n in (1, 1, 2))
    assert shades(first) == shades(again) != shades(other)
    again.set_epoch(1)
    assert shades(first) != shades(again)
    assert sorted(shades(first)) == sorted(shades(again)) == list(range(20))


def test_evaluation_takes_the_first_records_and_checks_them(make, splits):
    root = make({"train.tar": shard([1]), "val.tar": shard([2, 3, 4, 5], ["x", "", "y", "z"])}, "")
    with pytest.raises(InputError, match=r"validation\[1\]: empty caption"):
        splits(root)
    assert shades(splits(root, "--skip_bad_records", "--max_eval_samples=2")["validation"]) == [2, 4]


def test_a_table_of_names_can_be_streamed_too(make, splits):
    rows = "".join(f"{shade}.png,x\n" for shade in range(10))
    data = splits(make({"m.csv": "image,text\n" + rows, **{f"{n}.png": picture(n) for n in range(10)}}, ""))
    assert not hasattr(data["train"], "__len__")
    assert sorted(shades(data["train"]) + shades(data["validation"])) == list(range(10))


def test_one_image_cannot_be_split(make, splits):
    with pytest.raises(InputError, match="1 distinct image and no validation"):
        splits(make({"0.tar": shard([1, 1])}, ""))


def test_a_stream_needs_a_number_of_steps():
    with pytest.raises(InputError, match="--streaming needs --max_steps"):
        parse_flags(["--streaming", "--dataset_name=x"])

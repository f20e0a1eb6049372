import io

import datasets
import pytest
from datasets import ClassLabel, Dataset, Image
from PIL import Image as PillowImage

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.images import open_image
from hf_multiloss.data.labels import add_labels
from hf_multiloss.data.load import load_image_text
from hf_multiloss.data.splits import hold_out
from tests.data.reading import question, read, refusal

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands in for the Hub: every name loads the Parquet files of a local folder."""

    def write(config=None, **splits):
        files = {split: str(tmp_path / f"{split}.parquet") for split in splits}
        for split, table in splits.items():
            table.to_parquet(files[split])

        def load(name, asked_config, streaming):
            if asked_config != config:
                raise ValueError(f"Config name is missing. Please pick one among: ['{config}']")
            kind = datasets.IterableDataset if streaming else Dataset
            return {split: kind.from_parquet(file) for split, file in files.items()}

        monkeypatch.setattr(datasets, "load_dataset", load)

    return write


def stored(colour):
    buffer = io.BytesIO()
    PillowImage.new("RGB", (2, 2), colour).save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": "same-name.png"}


def table(colours, **columns):
    photos = [colour and stored(colour) for colour in colours]
    return Dataset.from_dict({"photo": photos, **columns}).cast_column("photo", Image())


def captions_by_colour(records):
    return {open_image(record["image"]).getpixel((0, 0)): record["captions"] for record in records}


def test_rows_of_one_image_merge_and_images_stay_undecoded(publish):
    publish(train=table([RED, BLUE, RED], text=["a", "b", "c"]), dev=table([GREEN, RED], text=["d", "e"]))
    data = load_image_text("someone/colours")
    assert captions_by_colour(data["train"]) == {RED: ["a", "c"], BLUE: ["b"]}
    assert captions_by_colour(data["validation"]) == {GREEN: ["d"], RED: ["e"]}
    assert data["train"].column_names == ["image", "captions", "image_id"]
    assert data["train"][0]["image"] == stored(RED)
    (red, blue), (green, red_again) = data["train"]["image_id"], data["validation"]["image_id"]
    assert red == red_again
    assert len({red, green, blue}) == 3
    assert [len(part) for part in hold_out(data["train"])] == [1, 1]


def test_a_split_column_overrides_the_name_of_the_part(publish):
    publish(test=table([RED, BLUE], caption=[["a", "b"], ["c"]], split=["train", "val"]))
    data = load_image_text("someone/colours")
    assert {split: captions_by_colour(records) for split, records in data.items()} == {
        "train": {RED: ["a", "b"]},
        "validation": {BLUE: ["c"]},
    }


def test_questions_merge_by_image(publish):
    answers = [[{"answer": text} for text in texts] for texts in (["b", "a", "a", "a"], ["c"], ["d"])]
    publish(train=table([RED, BLUE, RED], question=["p", "q", "r"], answers=answers))
    records = load_image_text("someone/colours")["train"]
    assert records.column_names == ["image", "questions", "image_id"]
    assert [record["image"] for record in records] == [stored(RED), stored(BLUE)]
    assert records["questions"][:] == [
        [question("p", ["a", "b"], [0.75, 0.25], votes=4), question("r", ["d"])],
        [question("q", ["c"])],
    ]


def test_class_numbers_become_their_names(publish):
    classes = ClassLabel(names=["cold", "warm"])
    publish(train=table([RED, BLUE, GREEN], text=list("abc"), label=[1, 0, -1]).cast_column("label", classes))
    assert load_image_text("someone/colours")["train"]["label"][:] == ["warm", "cold", ""]


def test_a_labels_file_names_stored_images_by_their_path(publish, tmp_path):
    photos = [{**stored(RED), "path": "red.png"}, {**stored(BLUE), "path": "blue.png"}]
    publish(train=Dataset.from_dict({"image": photos, "text": ["a", "b"]}).cast_column("image", Image()))
    (tmp_path / "labels.csv").write_text("image,label\nblue.png,cold\nred.png,warm")
    records = add_labels(load_image_text("someone/colours"), tmp_path / "labels.csv")["train"]
    assert [(record["image"], record["label"]) for record in records] == [
        (photos[0], "warm"),
        (photos[1], "cold"),
    ]


def test_labels_for_a_sample_copy_no_image(publish, tmp_path):
    photos = [{**stored(colour), "path": f"{colour[0]}.png"} for colour in (RED, RED, BLUE, RED)]
    publish(train=Dataset.from_dict({"image": photos, "text": list("abcd")}).cast_column("image", Image()))
    (tmp_path / "labels.csv").write_text("image,label\n0.png,cold\n255.png,warm")
    data = load_image_text("someone/colours")
    records = add_labels(data, tmp_path / "labels.csv")["train"]
    assert [(record["captions"], record["label"]) for record in records] == [
        (["a", "b", "d"], "warm"),
        (["c"], "cold"),
    ]
    assert len(list((tmp_path / "cache").rglob("*.arrow"))) == 1
    assert records.cache_files == data["train"].cache_files != []


def test_a_configuration_can_be_named(publish):
    publish("small", train=table([RED], text=["a"]))
    assert "['small']). Check the path or the name, --dataset_config_name" in refusal("someone/colours")
    assert load_image_text("someone/colours", dataset_config_name="small").num_rows == {"train": 1}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_of_names_takes_its_images_from_a_folder(publish, make, streaming):
    publish(train=Dataset.from_dict({"image": ["a.jpg"], "text": ["x"]}))
    assert read("someone/names", image_folder=make({}), streaming=streaming) == {"train": {"a.jpg": ["x"]}}


def test_a_stream_has_the_images_and_ids_of_the_download(publish):
    publish(train=table([RED, BLUE], text=["a", "b"]), dev=table([GREEN], text=["c"]))
    streams, data = (load_image_text("someone/colours", streaming=flag) for flag in (True, False))
    assert isinstance(streams, datasets.IterableDatasetDict)
    assert {split: list(streams[split]) for split in streams} == {split: list(data[split]) for split in data}


def test_a_split_column_divides_a_stream(publish):
    publish(test=table([RED, BLUE], caption=["a", "b"], split=["train", "val"]))
    streams = load_image_text("someone/colours", streaming=True)
    found = {split: captions_by_colour(records) for split, records in streams.items()}
    assert found == {"train": {RED: ["a"]}, "validation": {BLUE: ["b"]}, "test": {}}


def test_missing_images_and_captions_are_listed(publish):
    publish(train=table([RED, None], text=["", "b"]))
    with pytest.raises(InputError, match=r"(?s)train\[0\]: empty caption.*train\[1\]: no image"):
        load_image_text("someone/colours")


def test_a_dataset_of_links_is_refused(publish):
    publish(train=Dataset.from_dict({"image": ["a.jpg"], "text": ["a"]}))
    with pytest.raises(InputError, match=r"none of the columns \(image, text\) holds images"):
        load_image_text("someone/links")


def test_a_name_that_is_nowhere_gives_both_reasons():
    with pytest.raises(InputError, match=r"no such file or folder, and .* Hub dataset \(.*Offline"):
        load_image_text("someone/nothing")

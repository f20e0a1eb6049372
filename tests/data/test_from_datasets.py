import io
import subprocess
import sys

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Image, IterableDataset
from PIL import ExifTags
from PIL import Image as PillowImage

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.from_datasets import as_records
from hf_multiloss.data.images import open_image
from tests.data.reading import picture, question, shade_of


def stored(shades, column="image", **columns):
    return Dataset.from_dict({column: list(map(picture, shades)), **columns}).cast_column(column, Image())


def test_what_needs_nothing_is_returned_itself():
    paths = Dataset.from_dict({"image": ["a.jpg"], "captions": [["x"]]})
    undecoded = stored([1], captions=[["x"]]).cast_column("image", Image(decode=False))
    transformed = stored([1], text=["x"]).with_transform(lambda batch: batch)
    for dataset in (None, [{"image": "a.jpg"}], paths, paths.to_iterable_dataset(), undecoded, transformed):
        assert as_records(dataset) is dataset


def test_rows_of_one_image_merge():
    records = as_records(
        stored([1, 2, 1], "photo", Text=list("abc"), split=["train", "?", "test"]).select([2, 1, 0])
    )
    assert [(shade_of(record), record["captions"]) for record in records] == [(1, ["c", "a"]), (2, ["b"])]
    assert records[0]["image"]["bytes"] == picture(1)


def test_names_start_from_the_working_folder(make, monkeypatch):
    monkeypatch.chdir(root := make({}))
    table = Dataset.from_dict({"file_name": ["a.jpg", "gone.jpg"], "question": ["Q", "R"], "answer": [2, 3]})
    with pytest.raises(InputError, match=r'\[1\]: no file "gone.jpg"'):
        as_records(table)
    with pytest.warns(UserWarning, match="Left out 1 row"):
        assert list(as_records(table, skip_bad_records=True)) == [
            {"image": str(root / "a.jpg"), "questions": [question("Q", ["2"])], "image_id": "a.jpg"}
        ]


@pytest.mark.parametrize("as_stream", [False, True])
def test_records_keep_their_other_columns(as_stream):
    table = stored([1], captions=[["x"]], label=[1], concepts=[["cat"]])
    table = table.cast_column("label", ClassLabel(names=["a", "b"]))
    records = as_records(table.to_iterable_dataset() if as_stream else table)
    image = {"bytes": picture(1), "path": None}
    assert list(records) == [{"image": image, "captions": ["x"], "label": 1, "concepts": ["cat"]}]
    assert records.features["label"].names == ["a", "b"]


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("texts", [{"text": ["x"]}, {"captions": [["x"]]}])
def test_a_decoding_column_gives_the_pixels_of_the_file(as_stream, texts):
    file, exif = io.BytesIO(), PillowImage.Exif()
    exif[ExifTags.Base.Orientation] = 3
    PillowImage.fromarray(np.array([[0, 51 * 257]], np.uint16)).save(file, "PNG", exif=exif)
    table = Dataset.from_dict({"image": [file.getvalue()], **texts}).cast_column("image", Image())
    (record,) = as_records(table.to_iterable_dataset() if as_stream else table)
    assert np.asarray(open_image(record["image"])).tolist() == [[[51] * 3, [0] * 3]]


def test_a_stream_without_features_is_known_by_its_first_row():
    def rows():
        for shade in (1, 2, 1):
            yield {"img": PillowImage.new("RGB", (2, 2), (shade,) * 3), "txt": "x", "url": "u"}

    records = list(as_records(IterableDataset.from_generator(rows)))
    assert [(shade_of(record), record["captions"]) for record in records] == [
        (1, ["x"]),
        (2, ["x"]),
        (1, ["x"]),
    ]
    assert records[0]["image_id"] == records[2]["image_id"] != records[1]["image_id"]


def test_importing_needs_no_reader():
    code = (
        "import sys, hf_multiloss.data.from_datasets; assert not {'datasets', 'chardet'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

import json
from pathlib import Path

import pytest
from datasets import Dataset

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.labels import add_labels
from hf_multiloss.data.load import load_image_text
from hf_multiloss.training.plan.records import find_classes
from tests.data.reading import by_image, read


@pytest.fixture
def labelled(make):
    """Labels a dataset of the given images from a file, which lies beside the dataset's folder."""

    def label(content, images="img/a.jpg img/b.jpg", name="labels.csv"):
        rows = "".join(f"{image},x,old\n" for image in images.split())
        root = make({"metadata.csv": "image,text,label\n" + rows, f"../{name}": content}, images)
        return by_image(add_labels(load_image_text(root), root.parent / name), "label")

    return label


@pytest.mark.parametrize("column", ["label", "Class", "category"])
def test_a_label_column_labels_the_records(make, column):
    root = make({"m.csv": f"image,text,{column}\na.jpg,x,NA\na.jpg,y,\nb.jpg,z,0012"})
    assert read(root, "label") == {"train": {"a.jpg": "NA", "b.jpg": "0012"}}
    assert find_classes([load_image_text(root)["train"]], []) == ["0012", "NA"]


@pytest.mark.parametrize("labels", [["dog", "cat"], [None], [["dog", "cat"]], [{"id": 1}], ["\ud83d"]])
def test_a_bad_label_stops_only_what_needs_labels(make, labels):
    rows = [{"image": "a.jpg", "text": "x", "category": label} for label in labels]
    data = load_image_text(make({"m.json": [*rows, {"image": "b.jpg", "text": "y", "category": 1}]}))
    assert by_image(data, "label") == {"train": {"a.jpg": "", "b.jpg": "1"}}
    with pytest.raises(InputError, match=r"no label.*:\n  \S*a\.jpg\nGive"):
        find_classes([data["train"]], [])


def test_concepts_are_read_from_lists_or_separated_names_and_add_up(make):
    root = make(
        {"m.csv": "image,text,Concepts\na.jpg,x,\"dog, red ball\"\na.jpg,y,\"['sea', 'dog']\"\nb.jpg,z,"}
    )
    assert read(root, "concepts") == {"train": {"a.jpg": ["dog", "red ball", "sea"], "b.jpg": []}}


def test_extra_columns_are_kept_when_named(make):
    root = make({"m.csv": "image,text,score,source\na.jpg,x,,web\na.jpg,y,0.5,\nb.jpg,z,2,book"})
    records = load_image_text(root, extra_columns="score, source")["train"]
    assert [(one["score"], one["source"]) for one in records] == [(0.5, "web"), (2, "book")]
    assert "score" not in load_image_text(root)["train"].column_names


def test_labels_that_look_alike_are_one_class(make):
    root = make({"m.csv": "image,text,label\na.jpg,x,caf\xe9 bar\nb.jpg,y,cafe\u0301\xa0 bar"})
    assert read(root, "label") == {"train": {"a.jpg": "caf\xe9 bar", "b.jpg": "caf\xe9 bar"}}


def test_data_without_labels_says_how_to_add_them(make):
    with pytest.raises(InputError, match=r"(?s)no label.*--labels_file"):
        find_classes([load_image_text(make({"m.csv": "image,text\na.jpg,x"}))["train"]], [])


FORMS = {
    "bare.csv": "filename,label\nb.jpg,0012\na.jpg,NA\na.jpg,NA\nelse.jpg,x\nelse.jpg,y",
    "ids.tsv": "image_id\tclass\nimg/a.jpg\tNA\n./img/b.jpg\t0012",
    "from-the-file.csv": "image,label\ndata/img/a.jpg,NA\ndata\\img\\b.jpg,0012",
    "other-machine.csv": "image,label\n/home/me/img/a.jpg,NA\n/home/me/img/b.jpg,0012",
    "excel.csv": "Labels\r\n\r\n Image ; Label \r\nC:\\x\\a.jpg;NA\r\n;\r\nC:\\x\\b.jpg;0012".encode(
        "utf-16"
    ),
    "rows.jsonl": '{"image": "a.jpg", "label": "NA"}\n{"image": "b.jpg", "label": "0012"}',
    "list.json": json.dumps([{"image": "a.jpg", "label": "NA"}, {"image": "b.jpg", "label": "0012"}]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_labels_file_in_any_form_replaces_the_labels(labelled, name):
    assert labelled(FORMS[name], name=name) == {"train": {"img/a.jpg": "NA", "img/b.jpg": "0012"}}


def test_the_closest_name_wins(labelled):
    content = "image,label\n1.jpg,top\nold/1.jpg,gone\ntest/1.jpg,inner"
    assert labelled(content, "1.jpg test/1.jpg") == {
        "train": {"1.jpg": "top"},
        "test": {"test/1.jpg": "inner"},
    }


def test_all_problems_come_in_one_message(labelled):
    with pytest.raises(InputError) as caught:
        labelled(
            "image,label\n1.jpg,x\n2.jpg,x\n2.jpg,y\n3.jpg,\nold/4.jpg,x",
            "a/1.jpg b/1.jpg 2.jpg 3.jpg a/4.jpg",
        )
    message = str(caught.value)
    assert 'labels.csv, row 2: "1.jpg" could be "a/1.jpg" or "b/1.jpg"' in message
    assert '"2.jpg" has the labels "x" (' in message
    assert 'row 3) and "y" (' in message
    assert 'no label for "3.jpg"' in message
    assert 'no label for "a/4.jpg"' in message


@pytest.mark.parametrize(
    ("name", "cause"),
    [("m.csv", "no label column"), ("gone.csv", "cannot be read"), ("a.jpg", "not a table")],
)
def test_a_file_without_labels_is_refused(make, name, cause):
    root = make({"m.csv": "image,text\na.jpg,x"})
    with pytest.raises(InputError, match=f"{name}: {cause}"):
        add_labels(load_image_text(root), root / name)


def test_records_without_ids_go_by_their_paths(make):
    root = make({"labels.csv": "image,label\na.jpg,1"})
    data = {"train": Dataset.from_dict({"image": ["/photos/a.jpg"]})}
    assert add_labels(data, root / "labels.csv")["train"].to_list() == [
        {"image": "/photos/a.jpg", "label": "1"}
    ]


def test_ucm_images_get_the_class_of_their_hundred(shared):
    root = shared / "data/ucm-captions"
    data = add_labels(load_image_text(root), root / "labels.csv")
    # The set numbers its images class by class, a hundred each.
    pairs = {
        ((int(Path(image).stem) - 1) // 100, label)
        for labels in by_image(data, "label").values()
        for image, label in labels.items()
    }
    assert len(pairs) == len({label for _, label in pairs}) == 21
    assert (0, "agricultural") in pairs

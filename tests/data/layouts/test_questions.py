import json
from collections import Counter
from pathlib import Path

import pytest

from hf_multiloss.data.load import load_image_text
from tests.data.reading import coco_name, official_vqa, question, read, refusal

HEADER = "image,question,answer\n"
TRAIN, VAL = coco_name("train2014", 25), coco_name("val2014", 25)
TRAIN_FILES = official_vqa("train2014", [(25, "Who?", ["me"], "other")])
VAL_FILES = official_vqa("val2014", [(25, "Is it?", ["no"] * 4 + ["yes"] * 6, "yes/no")])
EXPECTED = {
    "train": {TRAIN: [question("Who?", ["me"], answer_type="other")]},
    "validation": {VAL: [question("Is it?", ["yes", "no"], [0.6, 0.4], 10, "yes/no")]},
}


def questions_in(source):
    return read(source, "questions")


def test_a_record_keeps_every_question_and_has_no_captions(make):
    rows = [
        {"file_name": "a.jpg", "question": " Colour? ", "answer": "red", "answer_type": " Colour "},
        {"file_name": "a.jpg", "question": "Colour?", "answer": ["pink", "tan", "red", "red "]},
    ]
    root = make({"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    questions = [
        question("Colour?", ["red"], answer_type="colour"),
        question("Colour?", ["red", "pink", "tan"], [0.5, 0.25, 0.25], votes=4),
    ]
    assert load_image_text(root)["train"].to_list() == [
        {"image": str(root / "a.jpg"), "questions": questions, "image_id": "a.jpg"}
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.json", '[{"image": "a.jpg", "question": "Size?", "answer": [3.50, 12]}]'),
        ("m.csv", HEADER + 'a.jpg,Size?,"[3.50, 12]"'),
    ],
)
def test_numbers_stay_as_written(make, name, content):
    assert questions_in(make({name: content}))["train"]["a.jpg"][0]["answers"] == ["3.50", "12"]


@pytest.mark.parametrize(
    ("weights", "shares", "votes"),
    [("[0.25 0.75]", [0.75, 0.25], 2), ("[0.5, 1.5]", [0.75, 0.25], 2), ("[3, 7]", [0.7, 0.3], 10)],
)
def test_weights_become_shares_and_whole_ones_count_votes(make, weights, shares, votes):
    root = make({"m.csv": f"image;question;answers;weights\na.jpg;Q;['x', 'y'];{weights}\nb.jpg;Q;z;"})
    assert questions_in(root)["train"] == {
        "a.jpg": [question("Q", ["y", "x"], shares, votes)],
        "b.jpg": [question("Q", ["z"])],
    }


def test_captions_and_questions_may_share_a_table(make):
    root = make({"m.csv": "image,caption,question,answer\na.jpg,a dog,Who?,me"})
    assert read(root) == {"train": {"a.jpg": ["a dog"]}}
    assert questions_in(root) == {"train": {"a.jpg": [question("Who?", ["me"])]}}


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ("image,question,answer,comment,category\na.jpg,Who?,me,,people", "questions"),
        ("image,question,caption\na.jpg,,a dog", "captions"),
    ],
)
def test_stray_columns_add_no_keys(make, content, key):
    assert load_image_text(make({"m.csv": content}))["train"].column_names == ["image", key, "image_id"]


def test_the_official_files_are_read_once_from_the_folder_or_either_file(make):
    root = make(TRAIN_FILES | VAL_FILES, [TRAIN, VAL])
    assert questions_in(root) == EXPECTED
    for name in VAL_FILES:
        assert questions_in(root / name) == {"validation": EXPECTED["validation"]}


def test_the_official_files_may_lie_in_two_folders(make):
    files = {
        f"{'Questions' if 'questions' in name else 'Annotations'}/{name}": content
        for name, content in (TRAIN_FILES | VAL_FILES).items()
    }
    assert questions_in(make(files, [TRAIN, VAL])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        next(iter(official_vqa("test-dev2015", [(1, "Who?", [], "")]).items())),
        next(iter(official_vqa("test2015", [(1, "Who?", [], "")]).items())),
        ("vqa_test.json", [{"image": "a.jpg", "question": "Who?"}]),
    ],
)
def test_test_questions_without_answers_are_passed_over_with_a_notice(make, name, content):
    root = make({**TRAIN_FILES, **VAL_FILES, name: content}, [TRAIN, VAL])
    with pytest.warns(UserWarning, match=f"{name}: not used"):
        assert questions_in(root) == EXPECTED


@pytest.mark.parametrize(("kept", "lost"), [(0, "annotations"), (1, "questions")])
def test_half_of_the_validation_files_is_refused(make, kept, lost):
    name = list(VAL_FILES)[kept]
    root = make({**TRAIN_FILES, name: VAL_FILES[name]}, [TRAIN, VAL])
    assert f"{name}: its VQA {lost} file is missing" in refusal(root)


@pytest.mark.parametrize(
    ("keys", "causes"),
    [
        ([7], ["questions[0]: empty answer", "annotations[0]: empty question"]),
        ([0, 0], ['"0" is used twice']),
    ],
)
def test_official_entries_must_pair_up(make, keys, causes):
    entries = [{"question_id": key, "image_id": 25, "answers": [{"answer": "me"}]} for key in keys]
    root = make({**TRAIN_FILES, "v2_mscoco_train2014_annotations.json": {"annotations": entries}}, [TRAIN])
    assert all(cause in refusal(root) for cause in causes)


def test_official_ids_may_be_written_as_floats(make):
    asked = {"questions": [{"question_id": 0.0, "image_id": 25.0, "question": "Who?"}]}
    root = make({**TRAIN_FILES, "v2_OpenEnded_mscoco_train2014_questions.json": asked}, [TRAIN])
    assert questions_in(root) == {"train": EXPECTED["train"]}


def test_splits_with_different_kinds_of_text_are_refused(make):
    root = make({"train.csv": "image,caption\na.jpg,x", "test.csv": HEADER + "b.jpg,Who?,me"})
    assert all(line in refusal(root) for line in ("train.csv: captions", "test.csv: questions"))


MISTAKES = [
    (HEADER + "a.jpg,,me", 'row 2: empty question for "a.jpg"'),
    (HEADER + "a.jpg,Who?,me\nb.jpg,Who?, ", 'row 3: empty answer for "b.jpg"'),
    (HEADER + "a.jpg,Who?,[]", "row 2: empty answer"),
    (HEADER + "a.jpg,Who?,['me' '']", "row 2: empty answer"),
    (HEADER + "a.jpg,Who?,[{'text': 'me'}]", "row 2: an answer that is not text"),
    ("image,question,reply\na.jpg,Who?,me", "no answer column"),
    ("image,ask,answer\na.jpg,Who?,me", "no question column"),
    ("image,question,answer,weights\na.jpg,Who?,me,[1 2]", "row 2: 2 weight(s) beside 1 answer(s)"),
    *(
        (f"image,question,answer,weights\na.jpg,Who?,me,{weight}", "row 2: weights that are not all positive")
        for weight in ("0", "-1", "nan", "inf", "heavy")
    ),
]


@pytest.mark.parametrize(("content", "cause"), MISTAKES)
def test_a_mistake_is_refused_with_its_place_and_cause(make, content, cause):
    message = refusal(make({"m.csv": content}))
    assert "m.csv" in message
    assert cause in message


def all_questions(records):
    return [(Path(record["image"]).name, asked) for record in records for asked in record["questions"]]


def test_vqa_rad_keeps_every_entry(shared):
    root = shared / "data/vqa-rad"
    data = load_image_text(root)
    assert set(data) == {"train", "test"}
    for split, records in data.items():
        entries = json.loads((root / f"{split}set.json").read_text())
        found = all_questions(records)
        assert Counter((name, asked["question"], *asked["answers"]) for name, asked in found) == Counter(
            (entry["image_name"], entry["question"].strip(), str(entry["answer"]).strip())
            for entry in entries
        )
        assert {asked["answer_type"] for _, asked in found} == {"open", "closed"}


@pytest.mark.parametrize("folder", ["vqav2-mini", "formats/blip_vqa"])
def test_real_questions_have_ten_votes(shared, folder):
    records = load_image_text(shared / "data" / folder)["train"]
    found = all_questions(records)
    assert len(records) == len(list((shared / "data" / folder).rglob("*.jpg")))
    assert {asked["votes"] for _, asked in found} == {10}
    name, first = found[0]
    assert name == "COCO_train2014_000000000025.jpg"
    assert first["answers"] == ["tree", "log", "fallen tree", "trees"]
    assert first["weights"] == [0.5, 0.3, 0.1, 0.1]

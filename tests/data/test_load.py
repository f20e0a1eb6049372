import csv
import io
import json
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from hf_multiloss.data.load import load_image_text
from tests.data.reading import coco_name, official_vqa, question, read, refusal

HEADER = "file_name,text\n"


def karpathy(*entries, **extra):
    return {
        "images": [
            {"filename": name, "split": split, "sentences": [{"raw": text} for text in texts], **extra}
            for name, split, texts in entries
        ]
    }


def coco(captions):
    return {
        "images": [{"id": key, "file_name": name} for key, name in enumerate(captions)],
        "annotations": [
            {"image_id": key, "caption": text}
            for key, texts in enumerate(captions.values())
            for text in texts
        ],
    }


# Layouts


def test_a_record_has_an_absolute_path_captions_and_an_id(make, monkeypatch):
    root = make({"metadata.csv": HEADER + "a.jpg,one\nb.jpg,two\n./a.jpg, three \n"})
    monkeypatch.chdir(root)
    assert load_image_text(".")["train"].to_list() == [
        {"image": str(root / "a.jpg"), "captions": ["one", "three"], "image_id": "a.jpg"},
        {"image": str(root / "b.jpg"), "captions": ["two"], "image_id": "b.jpg"},
    ]


@pytest.mark.parametrize(
    ("folder", "extra"),
    [
        ("", {}),
        ("images/", {}),
        ("val2014/", {"filepath": "val2014"}),
        ("img/val2014/", {"filepath": "val2014"}),
    ],
)
def test_karpathy_json_finds_its_images_and_renames_its_splits(make, folder, extra):
    entries = [("a", "test", ["1"]), ("b", "restval", ["2"]), ("c", "val", ["3"]), ("d", "train", ["4", "5"])]
    root = make({"dataset.json": karpathy(*entries, **extra)}, [folder + name for name in "abcd"])
    expected = {
        "train": {f"{folder}b": ["2"], f"{folder}d": ["4", "5"]},
        "validation": {f"{folder}c": ["3"]},
        "test": {f"{folder}a": ["1"]},
    }
    assert read(root) == read(root / "dataset.json") == expected


def test_karpathy_tokens_stand_in_for_a_missing_raw_text(make):
    root = make({"d.json": {"images": [{"filename": "a.jpg", "sentences": [{"tokens": ["a", "dog"]}]}]}})
    assert read(root) == {"train": {"a.jpg": ["a dog"]}}


@pytest.mark.parametrize("inside", ["", "images/"])
def test_coco_files_take_the_images_of_their_own_split(make, inside):
    train, val = f"{inside}train2017/1.jpg", f"{inside}val2017/1.jpg"
    files = {
        "annotations/captions_train2017.json": coco({"1.jpg": ["a", "b"]}),
        "annotations/captions_val2017.json": coco({"1.jpg": ["c"]}),
        "annotations/instances_val2017.json": "never parsed",
    }
    root = make(files, [train, val])
    assert (
        read(root) == read(root / "annotations") == {"train": {train: ["a", "b"]}, "validation": {val: ["c"]}}
    )
    assert read(root / "annotations/captions_val2017.json") == {"validation": {val: ["c"]}}


def test_split_folders_keep_images_of_one_name_apart(make):
    files = {
        "train/metadata.csv": HEADER + "1.jpg,a",
        "Dev/metadata.jsonl": {"file_name": "1.jpg", "text": "b"},
    }
    root = make(files, "train/1.jpg Dev/1.jpg")
    assert read(root) == {"train": {"train/1.jpg": ["a"]}, "validation": {"Dev/1.jpg": ["b"]}}
    assert read(root / "Dev") == {"train": {"Dev/1.jpg": ["b"]}}


def test_one_table_takes_its_splits_from_the_image_folders(make):
    root = make({"metadata.csv": HEADER + "train/a.jpg,a\nvalid/b.jpg,b"}, "train/a.jpg valid/b.jpg")
    assert read(root) == {"train": {"train/a.jpg": ["a"]}, "validation": {"valid/b.jpg": ["b"]}}


def test_an_image_in_two_splits_has_one_id(make):
    root = make({"metadata.csv": "image,caption,Split\na.jpg,one,train\na.jpg,two,TEST"})
    assert read(root) == {"train": {"a.jpg": ["one"]}, "test": {"a.jpg": ["two"]}}


def test_the_metadata_of_sibling_folders_adds_up(make):
    root = make(
        {f"{name}/metadata.csv": f"{HEADER}1.jpg,{name}" for name in ("cat", "dog")}, "cat/1.jpg dog/1.jpg"
    )
    assert read(root) == {"train": {"cat/1.jpg": ["cat"], "dog/1.jpg": ["dog"]}}


def test_files_that_hold_no_captions_are_passed_over(make):
    others = {
        "labels.csv": "filename,label\na.jpg,dog",
        "train_labels.csv": "filename,label\na.jpg,dog",
        "info.json": {"name": "pets"},
        "._metadata.csv": b"\0\5\x16\7",
        "test-run/predictions.jsonl": {"image": "a.jpg", "caption": "a guess"},
    }
    assert read(make({"metadata.csv": HEADER + "a.jpg,a", **others})) == {"train": {"a.jpg": ["a"]}}


def test_ids_survive_a_move(make, tmp_path):
    fixed = make({}, "far.jpg", folder="store") / "far.jpg"
    root = make({"metadata.csv": f"{HEADER}a.jpg,a\n{fixed},b"})
    before = read(root)
    (tmp_path / "deeper").mkdir()
    assert (
        read(root.rename(tmp_path / "deeper" / "moved"))
        == before
        == {"train": {"a.jpg": ["a"], str(fixed): ["b"]}}
    )


# Files as people save them

SAVED_FORMS = {
    "title": "My photos, 2024\n\nfile_name,text\nimg/a.jpg,NA\nimg/b.jpg,1990",
    "separator line": "sep=;\nfile_name;text\nimg/a.jpg;NA\nimg/b.jpg;1990",
    "header in words": " File Name , CAPTION \nimg/a.jpg , NA\nimg/b.jpg, 1990",
    "empty rows and columns": "file_name,text,,\n\nimg/a.jpg,NA,,\n,,,\n  \nimg/b.jpg,1990,,\n,,,\n",
    "index column": ",file_name,text\n0,img/a.jpg,NA\n1,img/b.jpg,1990",
    "Windows paths": HEADER + ".\\img\\a.jpg,NA\nimg\\b.jpg,1990",
    "paths of a Windows machine": HEADER + "C:\\Users\\me\\img\\a.jpg,NA\nC:\\Users\\me\\img\\b.jpg,1990",
    "names without their folder": HEADER + "a.jpg,NA\nb.jpg,1990",
    "title beside caption": "title,caption,image\nx,NA,img/a.jpg\ny,1990,img/b.jpg",
    "numbered captions": "image,caption_1,caption_2\nimg/a.jpg,NA,\nimg/b.jpg,,1990",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_gives_the_clean_records(make, form):
    root = make({"metadata.csv": SAVED_FORMS[form]}, "img/a.jpg img/b.jpg")
    assert read(root) == {"train": {"img/a.jpg": ["NA"], "img/b.jpg": ["1990"]}}


def test_json_numbers_stay_as_written(make):
    root = make({"metadata.jsonl": '{"file_name": 12, "text": [3.50, 1990]}'}, "12")
    assert read(root) == {"train": {"12": ["3.50", "1990"]}}


def test_brackets_alone_do_not_make_a_list(make):
    root = make({"metadata.csv": HEADER + "a.jpg,[blurred] a dog\na.jpg,[1]"})
    assert read(root) == {"train": {"a.jpg": ["[blurred] a dog", "[1]"]}}


@pytest.mark.parametrize(("on_disk", "in_file"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_however_they_are_composed(make, on_disk, in_file):
    name = unicodedata.normalize(on_disk, "café.jpg")
    root = make({"metadata.csv": HEADER + unicodedata.normalize(in_file, "café.jpg,a")}, name)
    assert Path(load_image_text(root)["train"][0]["image"]).samefile(root / name)


def test_utf8_is_never_taken_for_a_code_page(make):
    assert read(make({"metadata.csv": HEADER + "a.jpg,猫\n" * 30})) == {"train": {"a.jpg": ["猫"] * 30}}


WORDS = [
    "NA",
    "null",
    "1990",
    "0012",
    "a,b",
    "c;d",
    "e\tf",
    "g|h",
    '"hi"',
    "it's",
    "x\ny",
    "\\",
    "é",
    "狗",
    "🐶",
]
NAMES = ["NA", "0012", "1990", "a b.jpg", "c,d.jpg", "é.png", "sub/e.JPG", "狗.jpg"]


def as_table(rows, rng, header=None):
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    image = rng.choice(["file_name", "Image", "filepath"])
    header = (image, *(header or [rng.choice(["text", "Caption", "description"])]))
    order = rng.choice([1, -1])
    writer.writerows(row[::order] for row in [*rng.choice([[], [("Export",), ()]]), header, *rows])
    return text.getvalue()


def as_objects(form, objects, escape):
    if form.endswith(".json"):
        return json.dumps(objects, ensure_ascii=escape, indent=1)
    return "\n".join(json.dumps(cells, ensure_ascii=escape) for cells in objects)


def as_saved(text, rng):
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def phrase(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))


def as_form(form, captions, rng):
    pairs = [(name, text) for name, texts in captions.items() for text in texts]
    escape = rng.random() < 0.5
    if form == "rows.csv":
        return as_table(pairs, rng)
    if form == "lists.csv":
        show = rng.choice([json.dumps, repr, lambda texts: str(np.array(texts))])
        return as_table([(name, show(texts)) for name, texts in captions.items()], rng)
    if form in ("metadata.jsonl", "list.json"):
        rows = rng.choice([pairs, captions.items()])
        return as_objects(form, [{"file_name": name, "text": text} for name, text in rows], escape)
    entries = [(name, "train", texts) for name, texts in captions.items()]
    return json.dumps(
        coco(captions) if form == "coco.json" else karpathy(*entries), ensure_ascii=escape, indent=1
    )


@pytest.mark.parametrize(
    "form", ["rows.csv", "lists.csv", "metadata.jsonl", "list.json", "coco.json", "karpathy.json"]
)
def test_records_written_in_any_form_read_back_equal(make, form):
    for seed in range(30):
        rng = random.Random(seed)
        captions = {
            name: [phrase(rng) for _ in range(rng.randint(1, 3))]
            for name in rng.sample(NAMES, rng.randint(1, len(NAMES)))
        }
        content = as_saved(as_form(form, captions, rng), rng)
        assert read(make({form: content}, NAMES)) == {"train": captions}, seed


def random_question(rng):
    """A record's question, and the answers as they were given."""
    answers = rng.sample(WORDS, rng.randint(1, 3))
    counts = sorted((rng.randint(1, 4) for _ in answers), reverse=True)
    repeats = [answer for answer, count in zip(answers, counts, strict=True) for _ in range(count - 1)]
    shares = [count / sum(counts) for count in counts]
    expected = question(phrase(rng), answers, shares, sum(counts), rng.choice(["", "yes/no", "other"]))
    return expected, answers + rng.sample(repeats, len(repeats))


def as_vqa_files(form, entries, rng):
    if form == "official":
        return {
            name: json.dumps(content, indent=1)
            for name, content in official_vqa("train2014", entries).items()
        }
    wrap = rng.choice([list, lambda answers: [{"answer": answer, "sure": "yes"} for answer in answers]])
    show = rng.choice([json.dumps, repr, lambda items: str(np.array(items))]) if form == "rows.csv" else list
    rows = [
        (coco_name("train2014", image), text, answers[0] if len(answers) == 1 else show(wrap(answers)), kind)
        for image, text, answers, kind in entries
    ]
    header = ("Question", rng.choice(["answer", "answers"]), rng.choice(["answer_type", "Answer Type"]))
    if form == "rows.csv":
        return {form: as_table(rows, rng, header)}
    objects = [dict(zip(("image", *header), row, strict=True)) for row in rows]
    return {form: as_objects(form, objects, escape=rng.random() < 0.5)}


@pytest.mark.parametrize("form", ["rows.csv", "metadata.jsonl", "list.json", "official"])
def test_questions_written_in_any_form_read_back_equal(make, form):
    for seed in range(30):
        rng = random.Random(seed)
        questions, entries = {}, []
        for image in rng.choices(range(4), k=rng.randint(1, 8)):
            expected, given = random_question(rng)
            questions.setdefault(coco_name("train2014", image), []).append(expected)
            entries.append((image, expected["question"], given, expected["answer_type"]))
        files = {name: as_saved(text, rng) for name, text in as_vqa_files(form, entries, rng).items()}
        assert read(make(files, list(questions)), "questions") == {"train": questions}, seed


# Mistakes


def test_all_problems_come_in_one_message(make):
    rows = ["a.jpg,", "gone.jpg,x", "gone.jpg,y", "", ",z", *(f"{number}.jpg,x" for number in range(12))]
    message = refusal(make({"metadata.csv": HEADER + "\n".join(rows)}))
    assert "has 15 problems" in message
    assert 'metadata.csv, row 2: empty caption for "a.jpg"' in message
    assert 'metadata.csv, row 3: no file "gone.jpg"' in message
    assert "metadata.csv, row 6: no image file is named" in message
    assert "and 5 more" in message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", HEADER + 'a.jpg,x\na.jpg,one, two\na.jpg,"a" b\nb.jpg,\ngone.jpg,y\ngone.jpg,z'),
        (
            "m.jsonl",
            '{"image": "a.jpg", "text": "x"}\n{"image"\n7\n{"image": "b.jpg"}\n'
            + '{"image": "gone.jpg", "text": "y"}\n' * 2,
        ),
        ("m.txt", "a.jpg#0 x\nwhat\nis this\nb.jpg#0\ngone.jpg#0 y\ngone.jpg#1 z"),
    ],
)
def test_bad_rows_are_listed_together_or_skipped_and_counted(make, name, content):
    root = make({name: content})
    assert all(part in refusal(root) for part in ("has 4 problems", "--skip_bad_records"))
    with pytest.warns(UserWarning, match="Left out 5 rows"):
        assert read(root, skip_bad_records=True) == {"train": {"a.jpg": ["x"]}}


def test_skipping_every_row_is_refused(make):
    assert "No row is usable" in refusal(make({"m.csv": HEADER + "gone.jpg,x"}), skip_bad_records=True)


def test_a_missing_image_is_not_replaced_by_a_namesake(make):
    files = {f"{split}/metadata.csv": HEADER + "a.jpg,x" for split in ("train", "test")}
    assert 'row 2: no file "a.jpg"' in refusal(make(files, "test/a.jpg"))


def test_a_coco_split_does_not_borrow_the_images_of_another(make):
    files = {f"annotations/captions_{split}.json": coco({"a.jpg": ["x"]}) for split in ("train", "val")}
    assert 'no file "a.jpg"' in refusal(make(files, "train/other.jpg val/a.jpg"))


ONE_ID = [{"id": 0, "file_name": "a.jpg"}, {"id": 0, "file_name": "b.jpg"}]
MISTAKES = [
    ("m.csv", "", "m.csv: the file is empty"),
    ("m.csv", HEADER, "no rows"),
    ("m.csv", bytes(range(256)), "Save it as UTF-8"),
    ("m.csv", "file_name;notes\na.jpg;x", 'no caption column among "file_name", "notes"'),
    ("m.csv", "a.jpg,a dog", 'no image column among "a.jpg", "a dog"'),
    ("m.csv", "file_name,text,caption\na.jpg,x,y", 'could be any of "text", "caption"'),
    ("m.csv", "file_name,text,text\na.jpg,x,y", 'could be any of "text", "text"'),
    ("m.csv", HEADER + "a.jpg,x\nb.jpg,a dog, running", "row 3: more cells than the header"),
    ("m.csv", HEADER + 'a.jpg,"a dog\nb.jpg,a cat', "row 2: a quoted cell does not end"),
    ("m.tsv", 'image\ttext\na.jpg\t"Stop sign\nb.jpg\ta ruler of 12"', "row 2: a quote opens a text"),
    ("m.csv", HEADER + "a.jpg,[]", "row 2: empty caption"),
    ("m.csv", HEADER + "a dog " * 100 + ",a.jpg", "row 2: no file"),
    ("m.csv", "image,text,split\na.jpg,x,", "row 2: empty split"),
    ("m.jsonl", '{"image": "a.jpg", "text": "x"}\n\n{"image": ', "row 3, column 11: not valid JSON"),
    ("m.jsonl", '["a.jpg", "x"]', "row 1: not a JSON object"),
    ("m.jsonl", '{"image": "a.jpg", "text": NaN}', "row 1: empty caption"),
    ("m.jsonl", '{"image": "a.jpg", "text": {"en": "x"}}', "row 1: a caption that is not text"),
    ("m.jsonl", '{"image": "a.jpg", "text": "\\ud83d"}', "row 1: a caption cut in the middle"),
    ("m.json", "[" * 100_000, "nested"),
    ("m.json", {"photos": []}, "neither Karpathy JSON"),
    ("m.json", karpathy(("a.jpg", "train", [])), "images[0]: empty caption"),
    ("m.json", coco({"a.jpg": ["x"], "b.jpg": []}), 'images[1]: empty caption for "b.jpg"'),
    ("m.json", {**coco({"a.jpg": ["x"]}), "images": []}, 'annotations[0], whose image_id "0" is not in'),
    ("m.json", {**coco({"a.jpg": ["x"]}), "images": ONE_ID}, "have one id"),
    ("m.json", {**coco({"a.jpg": ["x"]}), "images": None}, 'no list called "images"'),
    ("m.json", [{"image": "a.jpg", "text": "x"}, 7], "entry [1]: not a JSON object"),
    ("m.json", ["a.jpg"], "not a list of JSON objects"),
    ("m.csv", HEADER + "a.jpg," + "x" * 20_001, "row 2: a caption of 20,001 characters"),
    ("m.csv", HEADER + "a.jpg," + "x" * 200_000, "row 2: a cell of more than 131,072 characters"),
    ("m.jsonl", '{"image": "a.jpg", "text": ' + "[" * 500 + "]" * 500 + "}", "row 1: a caption that is not"),
    ("m.xlsx", "x", "the workbook cannot be read"),
    ("m.parquet", "x", "not a Parquet file"),
    ("m.tar", "x" * 600, "not a WebDataset shard"),
    ("m.docx", "x", "not an annotation file"),
]


@pytest.mark.parametrize(("name", "content", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_a_mistake_is_refused_with_its_place_and_cause(make, name, content, cause):
    message = refusal(make({name: content}) / name)
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    "names", [("en.csv", "zh.csv"), ("train2014.csv", "train2017.csv"), ("metadata.csv", "old/metadata.csv")]
)
def test_rival_annotation_files_are_listed(make, names):
    root = make(dict.fromkeys(names, HEADER + "a.jpg,x"))
    assert all(f"  {root / name}\n" in refusal(root) for name in names)


def test_rival_image_folders_are_listed(make):
    root = make({"metadata.csv": HEADER + "a.jpg,x"}, "full/a.jpg small/a.jpg")
    assert f"  {root / 'full'}\n  {root / 'small'}\n" in refusal(root)


@pytest.mark.parametrize("name", ["val.csv", "more/metadata.csv"])
def test_a_part_that_cannot_be_read_is_not_dropped(make, name):
    root = make({"train.csv": HEADER + "a.jpg,x", name: "file_name,notes\nb.jpg,y"})
    assert f"{name}: no caption column" in refusal(root)


def test_a_folder_without_captions_says_what_to_add(make):
    assert "Add a metadata.csv" in refusal(make({}))


@pytest.mark.parametrize("source", ["", "photos", "./my/photos", "my/captions.json", Path("my/photos")])
def test_a_missing_path_is_not_taken_for_a_hub_name(source):
    assert refusal(source).startswith(f'No such file or folder: "{source}"')


# Real datasets


@pytest.mark.parametrize(
    ("folder", "images", "captions_each"),
    [
        ("ucm-captions", {"train": 1533, "validation": 210, "test": 210}, 5),
        ("coco-mini", {"train": 121, "validation": 176}, 5),
        ("formats/karpathy", {"train": 3, "validation": 3, "test": 3}, 5),
        ("formats/coco_captions", {"validation": 8}, 5),
        ("formats/blip_eval", {"test": 16}, 5),
        ("formats/blip_train", {"train": 8}, 5),
        ("formats/kaggle_captions", {"train": 8}, 5),
        ("formats/open_clip_tsv", {"train": 8}, 5),
        ("formats/txt_sidecar", {"train": 16}, 1),
        ("formats/hf_imagefolder_csv", {"train": 16}, 1),
        ("formats/hf_imagefolder_jsonl", {"train": 16, "test": 8}, 1),
    ],
)
def test_a_real_folder_gives_each_of_its_images_once(shared, folder, images, captions_each):
    root = shared / "data" / folder
    data = load_image_text(root)
    records = [record for split in data.values() for record in split.to_list()]
    assert data.num_rows == images
    assert {Path(record["image"]) for record in records} == set(root.resolve().rglob("*.jpg"))
    assert len({record["image_id"] for record in records}) == len(records)
    assert {len(record["captions"]) for record in records} == {captions_each}

"""Workbooks, Parquet, shards, saved datasets and plain folders, and the options that name things."""

import gzip
import io
import json
import random
from datetime import date

import openpyxl
import pyarrow.parquet
import pytest
from datasets import Dataset, DatasetDict, Image

from hf_multiloss.data.load import load_image_text
from tests.data.reading import by_shade, picture, question, read, refusal, tar

WORDS = ["NA", "null", "1990", "0012", "3.50", "a,b", '"hi"', "it's", "\\", "é", "狗", "🐶", "[1]"]
EXPECTED = {"train": {"a.jpg": ["x"], "b.jpg": ["y"]}}


def workbook(merged=None, **sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(buffer)
    return buffer.getvalue()


def parquet(table):
    buffer = io.BytesIO()
    table.to_parquet(buffer)
    return buffer.getvalue()


def write(form, rows, root):
    """Saves rows of (shade, cells) in a folder that has each shade's image as a file."""
    table = Dataset.from_list([{"image": f"{shade}.png", **cells} for shade, cells in rows])
    content = Dataset.from_list([{"image": picture(shade), **cells} for shade, cells in rows])
    if form == "workbook":
        printed = [[json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in table]
        (root / "m.xlsx").write_bytes(workbook(data=[table.column_names, *printed]))
    elif form == "to_json":
        table.to_json(root / "m.json")
    elif form == "columns":
        (root / "m.json").write_text(json.dumps(table.to_dict()))
    elif form == "pandas":
        table.to_pandas().to_json(root / "m.json")
    elif form == "parquet of names":
        table.to_parquet(root / "m.parquet")
    elif form == "parquet of bytes":
        content.to_parquet(root / "m.parquet")
    elif form == "parquet of images":
        content.cast_column("image", Image()).to_parquet(root / "data/train-00000-of-00001.parquet")
    elif form == "saved names":
        table.save_to_disk(root)
    elif form == "saved images":
        DatasetDict(train=content.cast_column("image", Image())).save_to_disk(root)
    else:
        for index, (shade, cells) in enumerate(rows):
            (root / f"{index:02}.tar").write_bytes(tar({"0.png": picture(shade), "0.json": cells}))


FORMS = [
    "workbook",
    "to_json",
    "columns",
    "pandas",
    "parquet of names",
    "parquet of bytes",
    "parquet of images",
    "saved names",
    "saved images",
    "shards",
]


def phrase(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))


def random_question(rng):
    weights, votes = rng.choice([([1.0], 1), ([0.7, 0.3], 10), ([0.5, 0.3, 0.1, 0.1], 10), ([0.75, 0.25], 4)])
    return question(phrase(rng), rng.sample(WORDS, len(weights)), weights, votes, rng.choice(["", "other"]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("kind", "draw"), [("captions", phrase), ("questions", random_question)])
def test_records_written_in_any_form_read_back_equal(make, form, kind, draw):
    for seed in range(4):
        rng, rows, expected = random.Random(seed), [], {}
        for shade in rng.choices(range(4), k=rng.randint(1, 6)):
            texts = [draw(rng) for _ in range(rng.randint(1, 3))]
            expected.setdefault(shade, []).extend(texts)
            rows.append((shade, {kind: texts, "label": f"00{shade}"}))
        root = make({f"{shade}.png": picture(shade) for shade in range(4)}, "", f"data{seed}")
        (root / "data").mkdir()
        write(form, rows, root)
        data = load_image_text(root)
        assert by_shade(data, kind) == {"train": expected}, seed
        assert by_shade(data, "label") == {"train": {shade: f"00{shade}" for shade in expected}}, seed


def test_a_workbook_gives_what_its_cells_show(make):
    rows = [["My photos"], [], [None, " File Name ", "CAPTION"], [0, "a.jpg", 1990], [], [1, "a.jpg", 2.5]]
    rows += [[2, "0012", "NA"], [3, "0012", date(2024, 2, 1)], [4, "0012", "two\nlines"]]
    root = make({"m.xlsx": workbook(notes=[["Made by me"]], photos=rows), "~$m.xlsx": "lock"}, "a.jpg 0012")
    assert read(root) == {"train": {"a.jpg": ["1990", "2.5"], "0012": ["NA", "2024-02-01", "two\nlines"]}}


def test_a_merged_cell_counts_in_each_of_its_rows(make):
    root = make({"m.xlsx": workbook("A2:A3", photos=[["image", "text"], ["a.jpg", "x"], [None, "y"]])})
    assert read(root) == {"train": {"a.jpg": ["x", "y"]}}


def test_a_workbook_problem_has_its_sheet_and_row(make):
    root = make({"m.xlsx": workbook(photos=[[], ["image", "text"], [], ["a.jpg", None]])})
    assert "m.xlsx, photos, row 4: empty caption" in refusal(root)


def test_sheets_add_up_only_if_they_are_named_as_splits(make):
    first, second = ([["image", "text"], row] for row in (["a.jpg", "x"], ["b.jpg", "y"]))
    root = make({"m.xlsx": workbook(Train=first, val=second)})
    assert read(root) == {"train": {"a.jpg": ["x"]}, "validation": {"b.jpg": ["y"]}}
    assert "\n  en\n  zh\n" in refusal(make({"m.xlsx": workbook(en=first, zh=second)}))


def test_the_shards_of_a_table_add_up(make):
    files = {
        f"train-0000{index}-of-00002.parquet": parquet(Dataset.from_list([{"image": name, "text": text}]))
        for index, (name, text) in enumerate([("a.jpg", "x"), ("b.jpg", "y")])
    }
    assert read(make(files)) == EXPECTED


def test_parquet_images_without_bytes_are_found_by_name(make):
    root = make({})
    table = pyarrow.table({"image": [{"bytes": None, "path": "a.jpg"}], "text": ["x"]})
    pyarrow.parquet.write_table(table, root / "m.parquet")
    assert read(root) == {"train": {"a.jpg": ["x"]}}


def test_nan_is_an_empty_caption(make):
    table = Dataset.from_dict({"image": ["a.jpg"], "text": [float("nan")]})
    assert "row 1: empty caption" in refusal(make({"m.parquet": parquet(table)}))


@pytest.mark.parametrize("streaming", [False, True])
def test_shards_take_any_image_format_and_their_splits_from_their_names(make, streaming):
    first = {"x/0.png": picture(1), "x/0.txt": "one\ntwo\n", "x/._0.txt": "?", "x/0.cls": "7"}
    second = {"1.txt": "three", "1.bmp": picture(2, "BMP"), "1.json": {"caption": "raw"}, "1.pth": b"?"}
    stats = parquet(Dataset.from_dict({"url": ["u"], "caption": ["raw"]}))
    files = {"train-0.tar": tar(first), "train-1.tar.gz": gzip.compress(tar(second)), "val/0.tar": tar(first)}
    data = load_image_text(make({**files, "train-0.parquet": stats}, ""), streaming=streaming)
    assert by_shade(data) == {"train": {1: ["one", "two"], 2: ["three"]}, "validation": {1: ["one", "two"]}}
    assert by_shade(data, "label")["train"] == {1: "7", 2: ""}


def test_a_shards_question_keeps_its_odd_spaces(make):
    asked = "Quelle couleur\N{NO-BREAK SPACE}?"
    shard = make({"0.tar": tar({"0.png": picture(1), "0.json": {"question": asked, "answer": "x"}})}, "")
    assert load_image_text(shard)["train"][0]["questions"][0]["question"] == asked


def test_a_rewritten_shard_is_read_again(make):
    for text in ("old", "new"):
        shard = make({"0.tar": tar({"0.png": picture(1), "0.txt": text})}, "") / "0.tar"
        assert by_shade(load_image_text(shard)) == {"train": {1: [text]}}


def test_every_bad_sample_of_a_shard_is_listed(make):
    samples = {"0.png": picture(0), "0.txt": "a", "1.png": picture(1), "2.txt": "b", "3.json": "{"}
    samples |= {"4.png": picture(4), "4.json": '{"caption": "\\ud83d"}', "5.png": bytes(9000)}
    message = refusal(make({"0.tar": tar(samples)[:12_000]}, ""))
    causes = ("0.tar/1.png", "[2]: no image", "3.json, row 1", "cut in the middle", "0.tar cannot be read")
    assert all(cause in message for cause in causes)


def test_each_line_of_a_sidecar_is_a_caption(make):
    files = {
        "a.txt": "photo, text, label\r\n0012\r\n",
        "val/b.jpg.txt": "狗".encode("utf-16"),
        "c.caption": "NA",
    }
    assert read(make(files, "a.jpg val/b.jpg c.png")) == {
        "train": {"a.jpg": ["photo, text, label", "0012"], "c.png": ["NA"]},
        "validation": {"val/b.jpg": ["狗"]},
    }


def test_missing_empty_and_stray_sidecars_are_named(make):
    with pytest.warns(UserWarning, match="gone.txt, have no image"):
        message = refusal(make({"a.txt": "x", "b.txt": "", "gone.txt": "y"}, "a.jpg b.jpg c.jpg"))
    assert 'b.txt: empty caption for "b.jpg"' in message
    assert 'c.jpg: no caption file "c.txt"' in message


@pytest.mark.parametrize("above", ["", "Images/"])
def test_a_folder_per_class_gives_labels_and_captions(make, above):
    train, deep, test = (
        above + name for name in ("train/cat/1.jpg", "train/0012/old/1.jpg", "test/cat/1.jpg")
    )
    root = make({"README.txt": "Pets"}, [train, deep, test])
    with pytest.warns(UserWarning, match="its 2 folders"):
        assert read(root) == {"train": {train: ["cat"], deep: ["0012"]}, "test": {test: ["cat"]}}
        assert read(root, "label") == {"train": {train: "cat", deep: "0012"}, "test": {test: "cat"}}


def test_folders_do_not_stand_in_for_a_table_with_unknown_columns(make):
    root = make({"m.csv": "image,Beschreibung\ncat/1.jpg,x"}, "cat/1.jpg dog/1.jpg")
    assert "name it with --caption_column" in refusal(root)


@pytest.mark.parametrize("name", ["m.csv", "m.txt"])
def test_options_name_the_columns(make, name):
    root = make({name: "Export, 2024\n图片;Alt Text;title;de;kind\na.jpg;x;no;ix;cat\nb.jpg;y;no;;dog"})
    options = {"image_column": "图片", "caption_column": "alt text,de", "label_column": "kind"}
    assert read(root, **options) == {"train": {"a.jpg": ["x", "ix"], "b.jpg": ["y"]}}
    assert read(root, "label", **options) == {"train": {"a.jpg": "cat", "b.jpg": "dog"}}


def test_a_misspelt_column_is_refused_with_the_real_ones(make):
    message = refusal(make({"m.csv": "image,text\na.jpg,x"}), caption_column="txet")
    assert '--caption_column "txet" is not among "image", "text"' in message


def test_options_name_questions_and_answers(make):
    root = make({"m.csv": "image,prompt,text\na.jpg,Who?,me"})
    data = load_image_text(root, question_column="prompt", answer_column="text")["train"]
    assert data.remove_columns("image").to_list() == [
        {"questions": [question("Who?", ["me"])], "image_id": "a.jpg"}
    ]


def test_numbered_answers_are_votes(make):
    root = make(
        {"m.csv": "image,question,answer_1,answer_2,answer_3,answer_4,answer_5\na.jpg,Q,no,yes,,yes,yes"}
    )
    assert read(root, "questions") == {"train": {"a.jpg": [question("Q", ["yes", "no"], [0.75, 0.25], 4)]}}


def test_an_option_names_the_image_folder(make):
    elsewhere, root = make({}, folder="store"), make({"m.csv": "image,text\na.jpg,x\nb.jpg,y"}, "")
    assert "--image_folder" in refusal(root)
    assert read(root, image_folder=elsewhere) == EXPECTED
    assert 'no such folder "gone"' in refusal(root, image_folder="gone")

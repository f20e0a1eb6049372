"""Layouts as people publish them give their records or a refusal, and never other records."""

import csv
import io
import json
import random
import shutil
import warnings
from pathlib import Path

import pytest

from hf_multiloss import load_image_text
from hf_multiloss.common.errors import InputError
from tests.data.reading import question, read, refusal

CASES = sorted(path.parent for path in Path(__file__).parent.glob("more-layouts/*/expected.json"))
DOG, CAT = "a dog runs", "a cat sleeps"
BOTH = {"train": {"a.jpg": [DOG], "b.jpg": [CAT]}}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def texts_by_name(data, names):
    return {
        next(name for name in names if f"/{record['image_id']}".endswith(f"/{name}")): sorted(
            record.get("captions") or [[one["question"], one["answers"]] for one in record["questions"]]
        )
        for records in data.values()
        for record in records
    }


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_public_layout_gives_its_records(case, zipped, tmp_path):
    expected = json.loads((case / "expected.json").read_text())
    source = shutil.make_archive(tmp_path / "data", "zip", case, "data") if zipped else case / "data"
    found = texts_by_name(load_image_text(source), expected)
    assert found == {name: sorted(texts) for name, texts in expected.items()}


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("docci", {"train": 1, "test": 1, "qual_dev": 1, "qual_test": 1}),
        ("iu_xray_annotation", {"train": 2, "validation": 2, "test": 2}),
        ("roco", {"train": 2, "validation": 2, "test": 2}),
        ("slake_validate", {"train": 1, "validation": 1, "test": 1}),
        ("vizwiz_captions", {"train": 2, "validation": 1}),
    ],
)
def test_and_its_splits(case, sizes):
    assert len(CASES) == 14
    assert load_image_text(CASES[0].with_name(case) / "data").num_rows == sizes


def as_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def objects(pairs, image="image", caption="caption"):
    return [{image: name, caption: text} for name, text in pairs]


def grouped(pairs):
    return {name: [text for other, text in pairs if other == name] for name, _ in pairs}


LAYOUTS = [
    lambda pairs: {"table.csv": as_csv([("image_id", "caption"), *pairs])},
    lambda pairs: {"rows.jsonlines": "\n".join(map(json.dumps, objects(pairs, "imgname", "report")))},
    lambda pairs: {"dump.json": {"version": "1", "data": objects(pairs, "imageId")}},
    lambda pairs: {"dump.json": {"annotations": objects(pairs, "image_id")}},
    lambda pairs: {"dump.json": {"train": objects(pairs), "val": []}},
    lambda pairs: {"dump.json": grouped(pairs)},
    lambda pairs: {
        "meta.json": {name: {"caption": own, "tags": "x, y"} for name, own in grouped(pairs).items()}
    },
    lambda pairs: {
        "meta.json": {name: [{"text": one} for one in own] for name, own in grouped(pairs).items()}
    },
    lambda pairs: {"meta.json": {f"q{n}": one for n, one in enumerate(objects(pairs, "imageId"))}},
    lambda pairs: {"pairs.tsv": "".join(f"{name}\t{text}\n" for name, text in pairs)},
    lambda pairs: {"extra/captions.txt": "".join(f"{name}\t {text}\n" for name, text in pairs)},
    lambda pairs: {
        "lists/train_caps.txt": "\n".join(text for _, text in pairs),
        "lists/train_ids.txt": "\n".join(name for name, _ in pairs),
    },
]
UNREADABLE = [
    lambda pairs: {"texts.xml": "".join(f"<a name='{name}'>{text}</a>" for name, text in pairs)},
    lambda pairs: {"deep/er/things.json": [list(pair) for pair in pairs]},
    lambda pairs: {"deep/texts.txt": "\n".join(text for _, text in pairs)},
]
NAMINGS = [
    lambda path: path,
    lambda path: Path(path).name,
    lambda path: Path(path).stem,
    lambda path: str(int(Path(path).stem[-4:])),
    lambda path: f"/home/someone/{path}",
    lambda path: f"https://example.org/files/{path}?size=2",
    lambda path: "D:\\data\\" + path.replace("/", "\\"),
]
DISTRACTIONS = [
    lambda paths: {"README.txt": "These are some photographs.\nUse them well."},
    lambda paths: {"config.json": {"name": "some photographs", "version": "the first one"}},
    lambda paths: {"labels.json": dict.fromkeys(paths, "golden retriever")},
    lambda paths: {"splits.json": dict.fromkeys(paths, "train")},
    lambda paths: {"sizes.json": {path: {"width": 3, "height": 4} for path in paths}},
    lambda paths: {"licences.txt": "".join(f"{path}\tCC BY 4.0\n" for path in paths)},
    lambda paths: {"where.tsv": "".join(f"{path}\thttps://example.org/{path}\n" for path in paths)},
    lambda paths: {"keywords.txt": "".join(f"{Path(path).stem}\t\tone\ttwo\n" for path in paths)},
    lambda paths: {f"boxes/{Path(path).stem}.txt": "0 0.5 0.5 0.2 0.1" for path in paths},
    lambda paths: {
        "run/predictions.jsonl": json.dumps(objects([(paths[0], "a guess")])[0]),
        "run/all_results.json": {},
    },
]


def test_random_records_in_random_layouts_come_back_or_are_refused(make):
    for seed in range(300):
        rng = random.Random(seed)
        folders = rng.choice([["images"], ["2023", "2024"], ["pics/one", "pics/two"]])
        paths = [f"{rng.choice(folders)}/img_{n:04}.jpg" for n in rng.sample(range(200), rng.randint(2, 6))]
        words = ["a", "red", "dog,", '"big"', "naïve", "tram", "3.50", "near", "sea"]
        truth = {
            path: [" ".join(["the", "old", *rng.choices(words, k=3)]) for _ in range(rng.randint(1, 3))]
            for path in paths
        }
        naming, layout = rng.choice(NAMINGS), rng.choice(LAYOUTS + UNREADABLE)
        files = layout([(naming(path), text) for path in paths for text in truth[path]])
        for distraction in rng.sample(DISTRACTIONS, rng.randint(0, 3)):
            files |= distraction(paths)
        try:
            found = read(make(files, paths, f"data-{seed}"))
        except InputError as error:
            assert layout in UNREADABLE, (seed, error)
            continue
        assert found == {"train": truth}, seed


@pytest.mark.parametrize(
    "name", ["texts.xml", "notes/all.pkl", "years.json", "deep/er/list.txt", "captions", "2023/a.json"]
)
def test_class_folders_give_way_to_a_file_that_could_hold_the_texts(make, name):
    assert name in refusal(make({name: '["a", "b"]'}, "2023/a.jpg 2024/b.jpg"))


def test_but_not_to_notes_a_list_of_the_classes_or_a_runs_files(make):
    files = {
        "README.txt": "Pets.",
        "classes.txt": "Cat\ndog\n",
        "run/all_results.json": {},
        "run/a/b.json": {},
    }
    assert read(make(files, "cat/a.jpg dog/b.jpg")) == {"train": {"cat/a.jpg": ["cat"], "dog/b.jpg": ["dog"]}}


def test_a_rarer_layout_is_no_rival_to_a_usual_one_but_may_add_a_split(make):
    files = {"train.json": objects([("a.jpg", DOG)]), "val.json": {"b.jpg": CAT}, "old.json": {"a.jpg": CAT}}
    assert read(make(files)) == {"train": {"a.jpg": [DOG]}, "validation": {"b.jpg": [CAT]}}


@pytest.mark.parametrize(
    ("files", "images", "cause"),
    [
        ({"x.json": {"a": DOG, "b": CAT}}, "a.jpg a.png b.jpg", r'"a" could be .*a.jpg or .*a.png'),
        ({"x.json": {"1": DOG, "2": CAT}}, "p_01.jpg q_01.jpg p_02.jpg", r'"1" could be'),
        ({"x.json": {"a.jpg": DOG}, "y.json": {"a.jpg": CAT}}, "a.jpg", "more than one file"),
        (
            {"x.json": {"old": objects([("a.jpg", DOG)]), "new": objects([("a.jpg", CAT)], "img")}},
            "a.jpg",
            "any of",
        ),
        (
            {"caps.txt": f"{DOG}\n{CAT}\n{DOG}", "names.txt": "a.jpg\nb.jpg"},
            "a.jpg b.jpg",
            "cannot be shared",
        ),
        ({"caps.txt": f"{DOG}\n\n{CAT}\n{DOG}", "names.txt": "a.jpg\nb.jpg"}, "a.jpg b.jpg", "row 2: empty"),
        ({"one/a.txt": DOG, "two/a.txt": CAT}, "images/a.jpg", "any of"),
        (
            {"x.json": [{"images": ["a.jpg", "b.jpg"], "question": "same?", "answer": "no"}]},
            "a.jpg b.jpg",
            "several",
        ),
        ({"x.json": '{"a.jpg": "a dog runs", "a.jpg": "a cat sleeps"}'}, "a.jpg", "stands twice"),
        (
            {"train.json": objects([("a.jpg", DOG)]), "val_results.json": objects([("b", CAT)], "image_id")},
            "a.jpg b.jpg",
            "val_results",
        ),
        ({"a.txt": "0 0.5 0.5 0.1 0.1"}, "a.jpg", "a.txt"),
        ({"val.csv": f"image,text\nval/1.jpg,{DOG}"}, "train/1.jpg", "no file"),
        ({"x.json": {"http://x/p/1.jpg": DOG, "http://y/q/1.jpg": CAT}}, "images/1.jpg", "none of its"),
        ({"m.csv": f"image,text\nall/dogs/1.jpg,{DOG}"}, "all/cats/1.jpg", "no file"),
        # A missing image gets no namesake from another folder.
        ({"x.json": {"/old/cats/1.jpg": CAT, "/old/dogs/2.jpg": DOG}}, "dogs/1.jpg dogs/2.jpg", "no file"),
    ],
)
def test_ambiguity_is_named(make, files, images, cause):
    with pytest.raises(InputError, match=cause):
        load_image_text(make(files, images))


@pytest.mark.parametrize("text", [f"{DOG}\n{CAT}\n\n\n", f"{DOG}\n\n{CAT}\n\n"])
def test_empty_lines_shift_no_caption_of_two_lists(make, text):
    assert read(make({"caps.txt": text, "names.txt": "a.jpg\nb.jpg"})) == BOTH


@pytest.mark.parametrize(
    ("files", "images"),
    [
        (
            {"m.csv": f"image_id,mask_path,title,report\na,a_m.png,Case 1,{DOG}\nb,b_m.png,Case 2,{CAT}"},
            "a_m.png b_m.png",
        ),
        ({"m.csv": f"image_id,url,text\na,http://x/9.jpg,{DOG}\nb,http://x/8.jpg,{CAT}"}, ""),
        ({"m.json": {"description": "x", "split": "train", "data": objects([("a", DOG), ("b", CAT)])}}, ""),
        ({"m.json": {"captions": {"a": DOG, "b": CAT}}}, ""),
        ({"m.tsv": f"{DOG}\ta.jpg\n{CAT}\tb.jpg"}, ""),
        ({"text/class_1/a.txt": DOG, "text/class_2/b.txt": CAT}, ""),
        ({"captions.json": {"a.jpg": DOG, "b.jpg": CAT}, "a.txt": "0 0.5 0.5 0.1 0.1"}, ""),
    ],
)
def test_lesser_columns_and_files_do_not_win(make, files, images):
    assert read(make(files, f"a.jpg b.jpg {images}")) == BOTH


@pytest.mark.parametrize(
    "files",
    [
        {"m.json": {"train_data": objects([("a.jpg", DOG)]), "val_data": objects([("b.jpg", CAT)])}},
        {"train.csv": f"image,text\na.jpg,{DOG}", "val.txt": f"b.jpg\t{CAT}"},
        {"train_captions.json": {"a.jpg": DOG}, "val.json": {"b.jpg": CAT}},
    ],
)
def test_no_split_is_lost_or_merged(make, files):
    assert read(make(files)) == {"train": {"a.jpg": [DOG]}, "validation": {"b.jpg": [CAT]}}


def test_a_conversation_in_parts_loses_its_system_turn_and_image_mark(make):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who <image> runs?"}]},
        {"role": "assistant", "content": "a dog"},
    ]
    folder = make({"chat.jsonl": json.dumps({"images": ["a.jpg"], "messages": turns})})
    assert read(folder, "questions") == {"train": {"a.jpg": [question("Who runs?", ["a dog"])]}}
    make({"chat.jsonl": json.dumps({"images": ["a.jpg"], "messages": turns[:2]})})
    assert "empty answer" in refusal(folder)


@pytest.mark.parametrize(("column", "answers"), [("answer", ["[4, 9]"]), ("answers", ["4", "9"])])
def test_numbers_in_brackets_are_one_answer_unless_the_column_is_of_several(make, column, answers):
    folder = make({"metadata.csv": f'file_name,question,{column}\na.jpg,Which?,"[4, 9]"\nb.jpg,Who?,me'})
    assert read(folder, "questions")["train"]["a.jpg"][0]["answers"] == answers


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": f"file_name,caption,split\na.jpg,{DOG},train\nb.jpg,{CAT},train\ntest/c.jpg,,test"},
        {
            "train.csv": f"file_name,caption\na.jpg,{DOG}\nb.jpg,{CAT}",
            "test.csv": "id,file_name\n1,test/c.jpg",
        },
        {"a.txt": DOG, "b.txt": CAT},
    ],
)
def test_a_test_split_without_texts_stops_nothing(make, files):
    with pytest.warns(UserWarning, match="test split has no texts"):
        assert read(make(files, "a.jpg b.jpg test/c.jpg")) == BOTH


def test_options_choose_the_splits_and_none_is_both_trained_and_scored(make):
    folder = make({"metadata.csv": f"file_name,caption,split\na.jpg,{DOG},Fold_1\nb.jpg,{CAT},test"})
    assert read(folder, train_split="test") == {"train": {"b.jpg": [CAT]}, "fold_1": {"a.jpg": [DOG]}}
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert set(read(folder, train_split="Fold_1", validation_split="test")) == {"train", "validation"}
    assert "both" in refusal(folder, train_split="test", test_split="test")
    assert "only test, fold_1" in refusal(folder, train_split="fold_2")


def test_labels_that_differ_in_case_are_one_class_unless_they_are_letters(make):
    labels = dict(zip("abcde", ["dog", "Dog", "dog", "A", "a"], strict=True))
    rows = [("file_name", "caption", "label"), *((f"{name}.jpg", DOG, one) for name, one in labels.items())]
    folder = make({"metadata.csv": as_csv(rows)}, [f"{name}.jpg" for name in labels])
    assert list(read(folder, "label")["train"].values()) == ["dog", "dog", "dog", "A", "a"]
    classes = make({}, "train/dog/1.jpg train/dog/2.jpg train/cat/3.jpg val/Dog/4.jpg", "classes")
    assert read(classes)["validation"] == {"val/Dog/4.jpg": ["dog"]}


def test_a_zip_that_has_changed_is_read_again_and_a_damaged_one_is_named(make, tmp_path):
    for text in (DOG, f"{CAT} here"):
        archive = shutil.make_archive(tmp_path / "all", "zip", make({"a.txt": text}, "a.jpg"))
        assert read(archive) == {"train": {"a.jpg": [text]}}
    Path(archive).write_bytes(Path(archive).read_bytes()[:60])
    assert "cannot be unpacked" in refusal(archive)

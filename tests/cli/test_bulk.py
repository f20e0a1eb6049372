"""Captioning and searching many images."""

import csv
import io
import json
import shutil
from unittest.mock import patch

import pytest

from hf_multiloss import InputError, Predictor, SearchIndex, load_image_text, write_sidecars
from hf_multiloss.cli import main
from hf_multiloss.cli.output import lines_of
from tests.tiny import records


@pytest.fixture
def predict(untrained, capsys):
    def run(*flags):
        main(["predict", str(untrained[0]), *map(str, flags), "--format=jsonl"])
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run


def test_sidecars_replace_nothing_unasked_and_load_as_a_dataset(predict, photos):
    shutil.copy(photos / "a.png", photos / "c.jpg")
    (photos / "b.txt").write_text("my own")
    shutil.copy(photos / "a.png", photos / "d.png")
    (photos / "d.caption").write_text("mine too")
    expected = {row["image"].rpartition("/")[2]: [row["caption"]] for row in predict(photos)}

    assert len(predict(photos, "--sidecar=txt")) == 3
    assert predict(photos, "--sidecar=txt") == []

    assert {one.name for one in photos.glob("*.txt")} == {"a.txt", "b.txt", "c.png.txt", "c.jpg.txt"}
    loaded = {one["image_id"]: one["captions"] for one in load_image_text(photos)["train"]}
    assert loaded == expected | {"b.png": ["my own"], "d.png": ["mine too"]}
    assert len(predict(photos, "--sidecar=txt", "--overwrite")) == 5
    assert (photos / "b.txt").read_text().splitlines() == expected["b.png"]


def test_in_python_they_take_a_folder_and_samples(untrained, photos):
    written = write_sidecars(Predictor.from_pretrained(untrained[0]), photos, "caption", samples=3)
    assert [(one.name, one.read_text().count("\n")) for one in written] == [
        (f"{n}.caption", 3) for n in "abc"
    ]


@pytest.mark.parametrize(
    "job", [[], ["--sidecar=txt"], ["--query=red"], ["--match=red"], ["--classes", "red", "blue"]]
)
def test_a_broken_image_is_named_and_passed_over(predict, photos, capsys, job):
    (photos / "b.png").write_bytes((photos / "b.png").read_bytes()[:60])
    with pytest.raises(SystemExit, match=r"1 image of 3 could not be read:\n.*b\.png"):
        predict(photos, *job)
    assert {json.loads(line)["image"][-5:] for line in capsys.readouterr().out.splitlines()} == {
        "a.png",
        "c.png",
    }


def test_no_text_breaks_its_row_or_becomes_a_formula():
    rows = [{"image": "=a\tb\n.png", "caption": '+1;=cmd|"x"', "score": -0.5}]
    assert list(lines_of(rows, "text", ["image", "score"])) == ["=a\\tb\\n.png\t-0.5000"]
    read = csv.reader(io.StringIO("\n".join(lines_of(rows, "csv", []))))
    assert list(read) == [["image", "caption", "score"], ["./=a\tb\n.png", '\'+1;=cmd|"x"', "-0.5"]]


def test_samples_depend_on_the_seed_and_not_on_the_other_images(predict, photos):
    def of_c(*flags):
        return [row["caption"] for row in predict(*flags, "--samples=4") if row["image"].endswith("c.png")]

    assert len(set(of_c(photos))) > 1
    assert of_c(photos) == of_c(photos / "c.png") != of_c(photos, "--seed=1")


def test_an_index_encodes_only_new_and_changed_images_and_finds_the_same(untrained, photos, tmp_path):
    predictor, file = Predictor.from_pretrained(untrained[0]), tmp_path / "photos.index"
    assert SearchIndex(predictor, file).add(photos) == 3
    for name, record in zip("bd", records(2, seed=5), strict=True):
        record["image"].save(photos / f"{name}.png")
    (photos / "a.png").unlink()

    assert SearchIndex(predictor, file).add(photos) == 2
    with patch.object(predictor.model, "encode_images", side_effect=AssertionError):
        index = SearchIndex(predictor, file)
        assert index.add(photos) == 0
        found = index.search("a red circle")

    for hits, rerank in (found, 0), (index.search("a red circle", rerank=2), 2):
        expected = predictor.search(photos, "a red circle", rerank=rerank)
        assert dict(hits) == pytest.approx(dict(expected), abs=1e-4)


def test_an_index_alone_notices_a_hit_that_has_changed_and_images_that_have_moved(untrained, photos):
    index = SearchIndex(predictor := Predictor.from_pretrained(untrained[0]))
    index.add(photos)
    records(1, seed=5)[0]["image"].save(photos / "a.png")
    assert dict(index.search("red")) == pytest.approx(dict(predictor.search(photos, "red")), abs=1e-4)
    photos.rename(photos.with_name("moved"))
    with pytest.raises(InputError, match="None of the indexed"):
        index.search("red")


def test_queries_repeat_and_an_image_finds_itself_first(predict, photos, tmp_path):
    index = f"--index={tmp_path / 'photos.index'}"
    assert [row["image"] for row in predict(photos / "b.png", "--query=red", index)] == [
        str(photos / "b.png")
    ]
    assert len(predict(photos / "a.png", photos / "c.png", "--query=red", index)) == 2

    rows = predict("--query=red", "--query=blue", f"--query_image={photos / 'b.png'}", index, "--top_k=1")

    assert [row["query"] for row in rows] == ["red", "blue", str(photos / "b.png")]
    assert (rows[2]["image"], rows[2]["score"]) == (str(photos / "b.png"), pytest.approx(1))


def test_an_index_refuses_another_model_and_replaces_no_other_file(untrained, photos, tmp_path):
    first, second = map(Predictor.from_pretrained, untrained)
    SearchIndex(first, tmp_path / "index").add(photos)
    with pytest.raises(InputError, match="another model"):
        SearchIndex(second, tmp_path / "index")
    for other in (photos / "a.png", untrained[0] / "model.safetensors", photos):
        with pytest.raises(InputError, match="no search index"):
            SearchIndex(first, other)


def test_an_interrupted_index_keeps_what_it_had_encoded(untrained, photos, tmp_path):
    predictor = Predictor.from_pretrained(untrained[0])
    (photos / "c.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"c\.png"):
        SearchIndex(predictor, tmp_path / "index").add(photos, batch_size=1)
    assert len(SearchIndex(predictor, tmp_path / "index")) == 2

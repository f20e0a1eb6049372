"""`hf-multiloss audit` and `audit`, with a tiny captioner that knows the scenes."""

import json
import shutil

import datasets
import pytest
import torch

from hf_multiloss import InputError, Predictor, audit, load_image_text
from hf_multiloss.auditing import evidence, findings
from hf_multiloss.cli import main
from hf_multiloss.data.images import open_image
from hf_multiloss.experiment.demo.scenes import write_scenes
from tests.benchmarks.noise import spoiled
from tests.tiny import captioned, save_folder, tiny_dual

MARKUP = '<script>document.title = "ran"</script><img src="x.png"> {{ 7 * 7 }} ["一只猫"]\u2028'.strip()
NOISY, WRONG = spoiled(captioned(160), 0.2, "swaps", seed=0)


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def audited(tmp_path_factory, scene_captioner):
    """A validation image is a copy of a training image, and eight unrelated ones share `MARKUP`."""
    home = tmp_path_factory.mktemp("audited")
    more = [one | {"captions": [MARKUP]} for one in captioned(8, seed=1)]
    data = save_folder(home / "<i>photos", {"train": NOISY, "validation": [NOISY[5], *more]})
    before = contents(data)
    main(["audit", str(data), f"--output_dir={home / 'out'}", f"--model={scene_captioner}"])
    assert contents(data) == before
    return home


def test_swapped_captions_are_found(audited):
    rows = lines(audited / "out/scores.jsonl")[: len(WRONG)]
    scores, flagged = (torch.tensor([row[name] for row in rows]) for name in ("score", "suspect"))
    wrong = torch.tensor(WRONG)

    pairs = [(f"train/{number}.png", text) for number, one in enumerate(NOISY) for text in one["captions"]]
    assert [(row["image_id"], row["caption"]) for row in rows] == pairs
    assert (scores[~wrong, None] > scores[wrong]).float().mean() > 0.95
    assert flagged[wrong].float().mean() > 0.7
    assert flagged[~wrong].float().mean() < 0.05


def test_the_clean_file_loads_as_the_data_without_its_suspects(audited):
    kept = [row for row in lines(audited / "out/scores.jsonl") if not row["suspect"]]
    data = load_image_text(audited / "out/clean.jsonl")

    loaded = [
        (split, one["image"], text) for split in data for one in data[split] for text in one["captions"]
    ]
    assert loaded == [(row["split"], row["image"], row["caption"]) for row in kept]
    assert {one["label"] for one in data["train"]} <= {one["label"] for one in NOISY}


def test_the_page_shows_the_worst_first_and_text_as_text(audited, browser, scene_captioner):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((audited / "out/audit.html").as_uri(), wait_until="networkidle")
    rows = sorted(
        (row for row in lines(audited / "out/scores.jsonl") if row["suspect"]), key=lambda row: row["score"]
    )
    own = Predictor.from_pretrained(scene_captioner).caption([row["image"] for row in rows], num_beams=1)

    shown = page.locator("#suspects dd:not(.score)").all_inner_texts()
    assert shown == [text for row, one in zip(rows, own, strict=True) for text in (row["caption"], one.text)]
    assert page.title() == "Audit of <i>photos"
    assert page.locator("#boilerplate b").all_inner_texts() == [MARKUP]
    copies = page.locator("#lookalikes .panel", has_text="train: train/5.png").inner_text()
    assert "validation: validation/0.png" in copies and "across splits" in copies
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth)"))
    assert page.locator("script").count() == 0
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_images_past_the_fitted_ones_and_the_kept_states_are_judged_as_well(
    tmp_path, scene_captioner, monkeypatch
):
    monkeypatch.setattr(findings, "FITTED_IMAGES", 48)
    found = audit(NOISY, tmp_path / "kept", scene_captioner)
    monkeypatch.setattr(evidence, "MOST_BYTES_OF_KEPT_STATES", 0)
    audit(NOISY, tmp_path / "not", scene_captioner)

    scores, wrong = torch.tensor([pair.score for pair in found.pairs]), torch.tensor(WRONG)
    assert (scores[~wrong, None] > scores[wrong]).float().mean() > 0.95
    assert (tmp_path / "kept/audit.html").read_bytes() == (tmp_path / "not/audit.html").read_bytes()


def test_captions_that_are_all_shifted_by_a_row_get_that_said(tmp_path, scene_captioner):
    data = captioned(100)
    shifted = [one | {"captions": data[row - 1]["captions"]} for row, one in enumerate(data)]
    found = audit(shifted, tmp_path, scene_captioner)
    assert "shifted by a row" in found.summary()[0]
    assert found.suspects == []


@pytest.mark.parametrize("same", ["image", "captions"])
def test_data_without_variety_gets_finite_scores_and_no_suspects(tmp_path, scene_captioner, same):
    found = audit([one | {same: NOISY[0][same]} for one in NOISY[:9]], tmp_path, scene_captioner)
    assert all(abs(pair.score) < 10 for pair in found.pairs)
    assert found.suspects == []


@pytest.mark.parametrize("rare", [10, 30, 60])
def test_a_caption_that_is_true_of_most_images_is_no_suspect_unless_the_model_misreads_one(
    tmp_path, scene_captioner, rare
):
    scenes = captioned(2500, seed=5)
    classes = {"purple circle": 90, "purple triangle": rare}
    data = [
        one | {"captions": [f"a {name}"], "file_name": "elsewhere.png", "text": "a note"}
        for name, count in classes.items()
        for one in [one for one in scenes if one["label"].startswith(name)][:count]
    ]
    found = audit(data, tmp_path, scene_captioner)

    own = Predictor.from_pretrained(scene_captioner).caption([one["image"] for one in data])
    misread = sum(one["captions"][0] not in text for one, (text, _) in zip(data, own, strict=True))
    assert len(found.suspects) <= misread + 0.03 * len(data)
    assert found.threshold.false_alarms >= len(found.suspects) / 2 - 1
    assert len(load_image_text(tmp_path / "clean.jsonl")["train"]) == len(data) - len(found.suspects)


def test_stored_images_are_copied_for_the_clean_file(tmp_path, scene_captioner):
    data = captioned(12)
    table = datasets.Dataset.from_list(data).cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "train.parquet")
    found = audit(tmp_path / "train.parquet", tmp_path / "out", scene_captioner)

    kept = [data[index] for index in dict.fromkeys(one.record for one in found.pairs if not one.suspect)]
    loaded = load_image_text((tmp_path / "out").rename(tmp_path / "moved") / "clean.jsonl")["train"]
    assert [open_image(one["image"]).tobytes() for one in loaded] == [one["image"].tobytes() for one in kept]


def test_nothing_is_replaced_unasked(audited, tmp_path, scene_captioner):
    data, earlier = audited / "<i>photos", shutil.copytree(audited / "out", tmp_path / "earlier")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/clean.jsonl").write_text("mine")
    before = contents(tmp_path) | contents(data)
    for source, folder, overwrite, message in [
        (data, earlier, False, "holds an audit"),
        (data, tmp_path / "mine", True, "no audit wrote"),
        (data, data, True, "part of the data"),
        (data, data / "eval2", True, "part of the data"),
        (data, data / "train", True, "part of the data"),
        (earlier / "clean.jsonl", earlier, True, "part of the data"),
        (data, tmp_path / "mine/clean.jsonl", True, "Cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(source, folder, scene_captioner, overwrite_output_dir=overwrite)
    assert contents(tmp_path) | contents(data) == before

    audit(NOISY[:8], earlier, scene_captioner, overwrite_output_dir=True)
    assert len(lines(earlier / "scores.jsonl")) == 16


def test_bad_input_is_named(tmp_path, scene_captioner):
    data, out = save_folder(tmp_path / "photos", {"train": NOISY[:6]}), tmp_path / "out"
    (data / "train/2.png").write_text("no image")
    write_scenes(tmp_path / "questions", {"train": 5}, questions=True)
    for part in tiny_dual():
        part.save_pretrained(tmp_path / "dual")
    for source, model, message in [
        (data, scene_captioner, r"2\.png: not an image"),
        (tmp_path / "questions", scene_captioner, "has questions, but no captions"),
        (load_image_text(data, streaming=True), scene_captioner, "cannot take a stream"),
        (NOISY[:3], scene_captioner, "needs at least 4"),
        ([*NOISY[:4], {"image": NOISY[0]["image"], "captions": []}], scene_captioner, "Record 4"),
        (NOISY, tmp_path / "dual", "needs a captioner"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(source, out, model, image_size=24)

    with pytest.warns(UserWarning, match="left out"):
        assert len(audit(data, out, scene_captioner, skip_bad_records=True).pairs) == 10

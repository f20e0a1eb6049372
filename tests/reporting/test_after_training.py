"""The report that a run leaves."""

import io
import re
import shutil

import datasets
import pytest
from PIL import Image

from hf_multiloss.experiment.results import write_results
from recipes import caption
from tests.benchmarks.noise import spoiled
from tests.reporting.saved_runs import cards, report, words
from tests.tiny import captioned, records, save_folder, trainer_for

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def finish(trainer):
    validation = trainer.eval_dataset
    before = trainer.predict(validation, metric_key_prefix="before")
    write_results(trainer, {"validation": validation}, before, trainer.train())


def stored(colour):
    Image.new("RGB", (24, 24), colour).save(png := io.BytesIO(), "PNG")
    return {"bytes": png.getvalue(), "path": None}


def test_stored_images_stand_beside_their_questions_also_after_a_move(tmp_path):
    rows = [
        {"image": stored(colour), "questions": [{"question": f"a {name}", "answers": ["bar"]}] * count}
        for count, (name, colour) in enumerate(COLOURS.items(), start=1)
    ]
    data = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image(decode=False))
    finish(trainer_for(tmp_path / "run", data, data, "vqa", max_steps=1, write_report=True))
    written = (tmp_path / "run/report.html").read_text(encoding="utf-8")

    for page in (written, report(shutil.move(tmp_path / "run", tmp_path / "moved"))):
        found = list(cards(page))
        assert len(found) == 6
        for text, image in found:
            name = text.partition("question a ")[2].split()[0]
            assert image.getpixel((9, 9)) == pytest.approx(COLOURS[name], abs=5)


def test_training_alone_leaves_a_report_of_its_logs(tmp_path):
    trainer_for(tmp_path, records(4), max_steps=2, write_report=True).train()

    text = words((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "2 steps." in text and "lm loss by step" in text and "Gradient norms by step" in text


def test_an_old_report_does_not_outlive_its_run(tmp_path):
    finish(trainer_for(tmp_path, records(4), records(2), max_steps=1, write_report=True))
    assert (tmp_path / "report.html").exists()

    again = trainer_for(tmp_path, records(4), records(2), max_steps=1, overwrite_output_dir=True)
    again.train()
    again.save_model()

    assert not [path for name in ("report*", "thumbnails*", "all_results*") for path in tmp_path.glob(name)]


def test_a_caption_runs_report_shows_its_wrong_training_captions(tmp_path, scene_captioner):
    train, wrong = spoiled(captioned(160), 0.1, "swaps", seed=0)
    photos = save_folder(tmp_path / "photos", {"train": train, "validation": captioned(20, seed=1)})
    places = {"dataset_name": photos, "model_name_or_path": scene_captioner, "output_dir": tmp_path / "run"}
    caption.main([*(f"--{name}={place}" for name, place in places.items()), "--max_steps=20", "--use_cpu"])

    section = (tmp_path / "run/report.html").read_text().partition('id="misfits"')[2]
    shown = re.findall(r'train/(\d+)\.png</figcaption>.*?<dd dir="auto">(.*?)</dd>', section, re.DOTALL)
    assert len(shown) == section.count("data:image/jpeg") == 6
    assert all(wrong[2 * int(row) + train[int(row)]["captions"].index(text)] for row, text in shown)

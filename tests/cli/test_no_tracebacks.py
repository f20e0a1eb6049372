"""Odd input works, or gets one clear line."""

import io
import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from hf_multiloss import InputError, Predictor
from hf_multiloss.cli import main
from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import ablation, caption
from tests.distributed.launching import ROOT
from tests.tiny import records, tiny, trainer_for

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file names and memory limits")


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "photos", {"train": 4, "validation": 2})
    for part in tiny():
        part.save_pretrained("start")
    return [
        "--dataset_name=photos",
        "--model_name_or_path=start",
        "--max_steps=1",
        "--use_cpu",
        "--write_report=false",
    ]


def test_ten_thousand_captions_of_one_image_are_refused_or_drawn_from(tmp_path):
    data = [records(1)[0] | {"captions": [f"red {number}" for number in range(10_000)]}]
    with pytest.raises(InputError, match=r"10,000 captions.*--max_texts_per_image"):
        trainer_for(tmp_path, data)
    assert trainer_for(tmp_path, data, max_texts_per_image=2, max_steps=1).train().global_step == 1


@on_linux
def test_a_batch_of_huge_images_needs_the_memory_of_one(tmp_path):
    Image.new("RGB", (12_000, 12_000), "red").save(tmp_path / "huge.png", compress_level=1)
    code = """
import re, resource, sys
from concurrent.futures import ThreadPoolExecutor
from hf_multiloss.data.images import open_image
resource.setrlimit(resource.RLIMIT_DATA, (1500 * 2**20,) * 2)
with ThreadPoolExecutor(4) as pool:
    images = list(pool.map(open_image, sys.argv[1:] * 4, [576] * 4))
assert all(one.width >= 576 and one.getcolors()[0][1] == (255, 0, 0) for one in images)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "huge.png"], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    "name",
    [
        "exif_landscape_6.jpg",
        "rgba_horse.png",
        "made_cat_grey16.png",
        "animated_squares.gif",
        "made_cat_grey16.tif",
    ],
)
def test_a_huge_image_is_shrunk_as_a_viewer_shows_it(shared, monkeypatch, name):
    from hf_multiloss.data import images

    file = shared / "data/awkward-images" / name
    shown = images.open_image(file)
    monkeypatch.setattr(images, "LARGE", 0)
    monkeypatch.setattr(Image.Image, "draft", lambda *_: None)
    side = min(shown.size) // 3 if name.endswith(("png", "gif", "tif")) else min(shown.size)

    assert images.open_image(file, side).tobytes() == shown.reduce(min(shown.size) // side).tobytes()


@on_linux
def test_a_latin_1_file_name_is_named_in_a_dataset_and_captioned_by_predict(flags, tmp_path, capsys):
    (folder := tmp_path / "latin").mkdir()
    for name, one in zip([os.fsdecode(b"caf\xe9"), "a"], records(2), strict=True):
        one["image"].save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text("red")

    with pytest.raises(SystemExit, match=r"(?s)caf.*not UTF-8"):
        caption.main(["--dataset_name=latin", *flags[1:]])
    capsys.readouterr()
    main(["predict", "start", "latin", "--format=jsonl"])

    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [os.path.exists(row["image"]) for row in rows] == [True, True]  # noqa: PTH110


@pytest.mark.parametrize("name", ["", " ", "caf\udce9"], ids=ascii)
def test_an_output_dir_that_cannot_serve_is_refused(flags, name):
    with pytest.raises(SystemExit, match="error: --output_dir"):
        caption.main([*flags, "--output_dir", name])


@pytest.mark.parametrize(
    "record", [{"captions": ["red"]}, {"image": None, "captions": ["red"]}, ("a.png", "red")], ids=str
)
def test_a_record_without_an_image_is_named(tmp_path, record):
    with pytest.raises(InputError, match=r"Record 1.*looks like"):
        trainer_for(tmp_path, [*records(1), record])


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        (KeyboardInterrupt(), "^130$"),
        (MemoryError(), "Out of memory"),
        (RuntimeError("CUDA out of memory."), "Out of memory"),
    ],
    ids=repr,
)
def test_ctrl_c_and_a_full_memory_end_a_command_with_one_line(flags, monkeypatch, fault, ending):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(Predictor, "caption", fail)
    with pytest.raises(BaseException, match=ending) as stop:
        main(["predict", "start", "photos"])
    assert stop.type is SystemExit


def test_chinese_is_written_as_utf_8_where_the_output_has_a_western_code_page(flags, tmp_path, monkeypatch):
    for table in tmp_path.rglob("metadata.jsonl"):
        table.write_text(table.read_text().replace('"a ', '"\\u72d7 '))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    trainer_for(tmp_path / "in-python", [records(1)[0] | {"captions": ["猫"]}])

    caption.main(flags)

    assert "狗" in written.getvalue().decode() and "\\u732b" in written.getvalue().decode()


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (caption.main, "--labels_file one --labels_file two"),
        (caption.main, "--caption_column one --caption_column two"),
        (ablation.main, "--image_folder one --image_folder two"),
        (main, "predict model photos --prompt one --prompt two"),
        (main, "check data --caption_column one --caption_column two"),
    ],
)
def test_a_second_value_does_not_silently_replace_the_first(command, arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        command(arguments.split())
    assert 'twice, as "one" and "two"' in str(stop.value) + capsys.readouterr().err


def test_lists_add_up_and_a_later_setting_overrides_with_a_word(capsys):
    from hf_multiloss import parse_flags

    _, args = parse_flags(
        ["--answer_candidates", "a", "--seed=1", "--answer_candidates", "b", "c", "--seed=2"], "vqa"
    )
    assert (args.answer_candidates, args.seed) == (["a", "b", "c"], 2)
    assert "--seed is given twice, so 2 replaces 1" in capsys.readouterr().err

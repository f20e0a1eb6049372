import json
import subprocess
import sys

import pytest
import torch
from transformers import BlipForConditionalGeneration

from hf_multiloss import Predictor
from hf_multiloss.cli import main
from hf_multiloss.inference.joins import join_words
from tests.tiny import records, trainer_for


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model whose captions vary with the image and end at different lengths."""
    folder = tmp_path_factory.mktemp("model")
    trainer = trainer_for(folder, records(8), loss_weights="lm=1", max_steps=80, learning_rate=5e-3)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture
def images():
    return [record["image"] for record in records(7)]


@pytest.mark.parametrize("beams", [1, 3])
def test_the_score_is_the_mean_token_probability_that_stock_blip_gives(saved, images, beams):
    predictor, stock = Predictor.from_pretrained(saved), BlipForConditionalGeneration.from_pretrained(saved)
    captions = predictor.caption(images, num_beams=beams, max_new_tokens=20)

    assert len({len(caption.text.split()) for caption in captions}) > 1
    for image, caption in zip(images, captions, strict=True):
        inputs = predictor.processor(image, caption.text, return_tensors="pt")
        inputs["input_ids"][:, 0] = stock.config.text_config.bos_token_id
        with torch.no_grad():
            expected = (-stock(**inputs, labels=inputs["input_ids"]).loss).exp()
        assert caption.score == pytest.approx(expected.item(), rel=1e-4)


def test_the_command_captions_files_and_folders_in_batches(saved, images, tmp_path, capsys):
    (tmp_path / "more").mkdir()
    paths = [tmp_path / "one.png", *(tmp_path / f"more/{index}.png" for index in range(6))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    predictor = Predictor.from_pretrained(saved)
    expected = [(str(path), predictor.caption(path)[0].text) for path in paths]
    command = ["predict", str(saved), str(paths[0]), str(tmp_path / "more"), "--batch_size=3"]

    main(command)
    assert [tuple(line.split("\t")) for line in capsys.readouterr().out.splitlines()] == expected

    main([*command, "--format=jsonl", "--max_new_tokens=1"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["image"], len(row["caption"].split())) for row in rows] == [(str(path), 1) for path in paths]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gone.png"], "gone.png"), (["--num_beams=0"], "num_beams is 0"), (["--device=moon"], '"moon"')],
)
def test_the_command_names_a_mistake(saved, images, tmp_path, arguments, message):
    images[0].save(tmp_path / "one.png")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(["predict", str(saved), str(tmp_path / "one.png"), *arguments])


def test_help_answers_without_torch():
    code = "import sys; sys.modules['torch'] = None; from hf_multiloss.cli import main; main(['--help'])"
    assert "predict" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("split", "written"),
    [
        ("a t - shirt , size 3 . 5 .", "a t-shirt, size 3.5."),
        ("the dog ' s bowl isn ' t full", "the dog's bowl isn't full"),
        ("1 , 000 people at 10 : 30 ( u . s . time )", "1,000 people at 10:30 (u.s. time)"),
        ('a sign says " stop " for $ 5', 'a sign says "stop" for $5'),
        ("穿 t 恤 的 3 个 孩 子 。", "穿t恤的3个孩子。"),
    ],
)
def test_captions_are_joined_as_people_write_them(split, written):
    assert join_words(split) == written


def test_bf16_is_offered_on_a_cpu_and_changes_scores_only_a_little(saved, images, tmp_path, capsys):
    images[0].save(photo := tmp_path / "photo.png")
    found = []
    for flags in ([], ["--fp32"], ["--bf16"]):
        main(["predict", str(saved), str(photo), "--format=jsonl", "--device=cpu", *flags])
        found.append(json.loads(capsys.readouterr().out)["score"])
    assert found[0] == found[1] != found[2] == pytest.approx(found[0], rel=0.05)

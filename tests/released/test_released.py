"""What commit 4bcce4f stored still opens. `format-1` has its files, and its runs' flags and results."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hf_multiloss import Predictor
from hf_multiloss.common.flags import overridden
from recipes import ablation, caption
from tests.distributed.launching import weights

STORED = Path(__file__).with_name("format-1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy_of_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_same(found, expected):
    assert [list(one) for one in found] == [pytest.approx(one, abs=1e-5) for one in expected]


def test_a_captioner_opens_with_its_prompt_and_heads():
    predictor = Predictor.from_pretrained("captioner")
    assert_same(predictor.caption(EXPECTED["images"]), EXPECTED["captions"])
    assert_same(predictor.match(EXPECTED["images"], "a red circle"), EXPECTED["matches"])


def test_a_dual_encoder_opens_with_its_classes():
    predictor = Predictor.from_pretrained("dual-encoder")
    assert_same(predictor.classify(EXPECTED["images"]), EXPECTED["classes"])
    similarities = [one.similarity for one in predictor.match(EXPECTED["images"], "a red circle")]
    assert similarities == pytest.approx(EXPECTED["dual_matches"], abs=1e-5)


@pytest.mark.parametrize("name", ["captioner", "dual-encoder"])
def test_a_model_is_saved_again_as_it_was(name):
    Predictor.from_pretrained(name).model.save_pretrained("again")
    entries = [json.loads(Path(one, "config.json").read_text())["multiloss"] for one in (name, "again")]
    assert entries[0] == entries[1]
    assert torch.equal(weights(name), weights("again"))


@pytest.mark.parametrize(
    ("stopped", "unbroken"), [("stopped", "captioner"), ("stopped-lora", "captioner-lora")]
)
def test_a_stopped_run_ends_as_its_unbroken_twin_did(stopped, unbroken):
    start = weights(f"{stopped}/checkpoint-2")

    caption.main([*EXPECTED["flags"][stopped], "--output_dir", stopped, "--resume_from_checkpoint", stopped])

    assert (weights(stopped) - weights(unbroken)).norm() < 1e-3 * (weights(unbroken) - start).norm()
    assert held_out(stopped) == EXPECTED["held_out"]


def test_a_finished_ablation_gives_its_table_without_training():
    table = Path("ablation/table.md")
    rows = table.read_text().partition("\n\n")[0]
    table.unlink()

    ablation.main([*EXPECTED["flags"]["ablation"], "--output_dir", "ablation"])

    assert table.read_text().startswith(rows)
    assert not list(Path("ablation").rglob("model.safetensors"))


def held_out(folder):
    return [json.loads(row)["image_id"] for row in Path(folder, "predictions.jsonl").read_text().splitlines()]


def test_training_on_from_a_result_keeps_its_validation_images_and_so_does_the_next_run():
    for start, result in [("captioner", "second"), ("second", "third")]:
        own = ["--max_steps=1", f"--model_name_or_path={start}", f"--output_dir={result}"]
        caption.main(overridden(EXPECTED["flags"]["stopped"], own))
        assert held_out(result) == EXPECTED["held_out"]


def test_a_stopped_run_refuses_a_decay_that_its_optimizer_would_overrule():
    own = ["--output_dir=stopped", "--resume_from_checkpoint=stopped", "--weight_decay=0.3"]
    with pytest.raises(SystemExit, match="trained with weight_decay"):
        caption.main(overridden(EXPECTED["flags"]["stopped"], own))


def test_the_rest_of_an_ablation_gets_the_validation_images_and_beams_of_its_finished_rows():
    shutil.rmtree("ablation/all")
    config = json.loads(Path("start/config.json").read_text())
    config["multiloss"]["hold_out"] = "by content"  # as a stock checkpoint would be held out
    Path("start/config.json").write_text(json.dumps(config))
    Path("ablation/lm=1/seed-1/generation_config.json").write_text('{"num_beams": 2}')

    ablation.main([*EXPECTED["flags"]["ablation"], "--output_dir", "ablation"])

    assert json.loads(Path("ablation/all/seed-1/generation_config.json").read_text())["num_beams"] == 2
    assert (
        json.loads(Path("ablation/all/seed-1/config.json").read_text())["multiloss"].get("hold_out") is None
    )

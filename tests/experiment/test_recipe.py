import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image
from transformers import AutoProcessor, BertConfig, BlipForConditionalGeneration

import hf_multiloss
from hf_multiloss import InputError, MultiLossBlip, SigmoidLoss
from hf_multiloss.common.flags import overridden
from hf_multiloss.experiment.demo.scenes import write_scenes
from hf_multiloss.experiment.flags import parse_flags
from hf_multiloss.experiment.results import summary
from hf_multiloss.publishing.publisher import Publisher
from hf_multiloss.reporting import page
from recipes import caption

RECIPE = Path(caption.__file__)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("short", "bleu4"), [(["--num_train_epochs=1"], 0.3), pytest.param([], 0.7, marks=pytest.mark.full)]
)
def test_the_demo_learns_offline_and_stock_blip_gives_its_captions(tmp_path, short, bleu4):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", RECIPE, "--use_cpu"]
    launch += [*short, "--cpu_threads=1"]  # other tests run beside it
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    said = subprocess.run(launch, cwd=tmp_path, env=offline, stdout=subprocess.PIPE, text=True, check=True)

    [run] = (tmp_path / "runs").iterdir()
    results = json.loads((run / "all_results.json").read_text())
    assert results["before_bleu4"] < 0.1
    assert results["eval_bleu4"] >= bleu4
    assert "this is the demo" in said.stdout
    assert "--dataset_name my-photos/" in said.stdout
    stock, report = BlipForConditionalGeneration.from_pretrained(run, output_loading_info=True)
    assert not report["missing_keys"]
    processor, rows = AutoProcessor.from_pretrained(run), read_lines(run / "predictions.jsonl")
    inputs = processor([Image.open(row["image"]) for row in rows], return_tensors="pt")
    ids = stock.generate(**inputs, num_beams=3, max_new_tokens=40)
    assert processor.batch_decode(ids, skip_special_tokens=True) == [row["prediction"] for row in rows]


def test_a_run_on_a_folder_holds_images_out_scores_the_test_split_and_can_be_continued(
    flags, tmp_path, capsys
):
    caption.main([*flags, "--do_predict", "--image_size=32"])

    out = tmp_path / "out"
    held_out = int(re.search(r"(\d+) images are held out", capsys.readouterr().out)[1])
    first = json.loads((out / "all_results.json").read_text())
    names = ("bleu4", "cider", "rouge_l", "loss_itm")
    assert {f"{prefix}_{name}" for prefix in ("before", "eval", "test") for name in names} <= set(first)
    assert [len(read_lines(out / name)) for name in ("predictions.jsonl", "test_predictions.jsonl")] == [
        held_out,
        3,
    ]

    caption.main([*flags, f"--model_name_or_path={out}", f"--output_dir={tmp_path / 'more'}"])

    second = json.loads((tmp_path / "more/all_results.json").read_text())
    for name in ("loss_lm", "loss_itc", "loss_itm", "cider"):
        assert second[f"before_{name}"] == pytest.approx(first[f"eval_{name}"], rel=1e-5)


def test_a_finished_run_is_replaced_only_when_asked(flags, tmp_path):
    caption.main(flags)
    weights = tmp_path / "out/model.safetensors"
    first = weights.read_bytes()

    with pytest.raises(SystemExit, match="already holds a run"):
        caption.main([*flags, "--seed=1"])
    assert weights.read_bytes() == first

    caption.main([*flags, "--overwrite_output_dir", "--max_steps=3"])
    assert weights.read_bytes() != first
    assert [path.name for path in weights.parent.glob("checkpoint-*")] == ["checkpoint-3"]


def test_each_run_without_an_output_dir_gets_a_fresh_folder():
    assert len({parse_flags(["--use_cpu"])[1].output_dir for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--loss_weights=lm=1,clip=1", 'no loss is called "clip". Choose from lm, itc, itm'),
        ("--loss_weights=lm=1,itc=-0.5", '"itc" has weight -0.5'),
        ("--loss_weights=lm=0,itc=0", "Every loss has weight 0"),
        ("--loss_weights=lm", 'cannot read "lm"'),
        ("--dataset_name={}/nowhere", "nowhere"),
        ("--dataset_name={}/holed", "0001.png"),
        ("--model_name_or_path={}/bert", '"bert" model, not BLIP'),
        ("--model_name_or_path={}/photos", "no model config"),
        ("--image_size=30", "multiple of 8"),
        ("--fp16", "no effect on a CPU"),
        ("--learning_rat=1", "--learning_rat"),
    ],
)
def test_a_mistake_stops_before_training_with_one_message(flags, tmp_path, flag, message):
    BertConfig().save_pretrained(tmp_path / "bert")
    write_scenes(tmp_path / "holed", {"train": 3})
    (tmp_path / "holed/train/0001.png").unlink()

    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        caption.main(overridden(flags, [flag.format(tmp_path)]))
    assert not list(tmp_path.glob("out/*"))


def test_a_mistake_prints_no_traceback():
    command = [sys.executable, RECIPE, "--loss_weights=x=1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: --loss_weights")
    assert "Traceback" not in result.stderr


def test_the_command_line_overrides_the_config_file_which_overrides_the_demo(tmp_path):
    config = tmp_path / "run.yaml"
    lines = ["learning_rate: 2e-5", "seed: 3", "freeze_vision: yes", "loss_weights: {lm: 1, itc: 0.25}"]
    config.write_text(
        "\n".join([*lines, "save_strategy: no", "output_dir: 007", "resume_from_checkpoint: true"])
    )

    _, args = parse_flags([f"--config={config}", "--seed=4"], demo={"learning_rate": 1.0, "max_steps": 9})

    assert (args.learning_rate, args.seed, args.max_steps, args.freeze_vision) == (2e-5, 4, 9, True)
    assert (args.loss_weights, args.save_strategy) == ("lm=1,itc=0.25", "no")
    assert (args.output_dir, args.resume_from_checkpoint) == ("007", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("learning_rat: 1", 'no flag is called "learning_rat"'), ("seed: x", "--seed"), ("- 1", "must hold")],
)
def test_a_bad_config_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_flags([f"--config={tmp_path / 'run.yaml'}"])


@pytest.mark.parametrize(("after", "worse"), [(0.4, True), (0.6, False)])
def test_a_result_worse_than_the_start_is_called_so(after, worse):
    assert ("WORSE" in summary({"before_cider": 0.5, "eval_cider": after}, [])) == worse


@pytest.mark.parametrize("task", ["caption", "retrieval", "vqa", "dual_encoder"])
def test_a_recipe_imports_only_public_names(task):
    tree = ast.parse(RECIPE.with_stem(task).read_text())
    [only] = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert only.module == "hf_multiloss"
    assert {alias.name for alias in only.names} <= set(hf_multiloss.__all__)


def test_a_recipe_draws_the_report_and_saves_the_model_once(flags):
    with (
        patch.object(page, "render", wraps=page.render) as drawn,
        patch.object(MultiLossBlip, "save_pretrained", autospec=True) as saved,
        patch.object(Publisher, "open"),
        patch.object(Publisher, "push") as pushed,
    ):
        caption.main(
            [*flags, "--save_strategy=no", "--push_to_hub", "--overwrite_hub_model", "--push_any_result"]
        )
    assert (drawn.call_count, saved.call_count, pushed.call_count) == (1, 1, 1)


def test_a_copied_recipe_can_weigh_losses_of_its_own():
    flags, losses = ["--use_cpu", "--loss_weights=mine=2"], {"mine": SigmoidLoss()}
    assert parse_flags(flags, losses=losses)[1].loss_weights == "mine=2"
    with pytest.raises(InputError, match='no loss is called "mine"'):
        parse_flags(flags)

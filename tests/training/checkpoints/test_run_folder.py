"""A run replaces only what an earlier run of ours wrote, only when asked, and only by something whole."""

import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor, BlipForConditionalGeneration, TrainerCallback

from hf_multiloss import InputError, MultiLossBlip
from hf_multiloss.cli import main
from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import caption
from tests.distributed.launching import ROOT
from tests.tiny import records, tiny, trainer_for

SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def opened(folder):
    return MultiLossBlip.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


def finished(folder, **options):
    trainer = trainer_for(folder, records(4), **SAVING | options)
    trainer.train()
    trainer.save_model()
    return trainer


class Interrupt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer.json",
        "report.html",
        "predictions.jsonl",
        "pytorch_model.bin",
        "adapter/a.txt",
        "checkpoint-1/config.json",
    ],
)
def test_a_users_own_file_is_never_replaced(tmp_path, name, overwrite):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")

    with pytest.raises(InputError, match=f"no run of ours wrote(?s:.*){name.partition('/')[0]}"):
        finished(tmp_path, overwrite_output_dir=overwrite, write_report=True)

    assert contents(tmp_path) == {Path(name): b"{}"}


def test_other_files_of_the_user_stay_beside_the_run(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "losses.png").write_text("my plot")
    finished(tmp_path)
    finished(tmp_path, overwrite_output_dir=True).create_model_card()
    assert [(tmp_path / name).read_text() for name in ("notes.txt", "losses.earlier.png")] == [
        "mine",
        "my plot",
    ]


def test_saving_or_reporting_alone_replaces_no_file_of_the_user(tmp_path):
    trainer = finished(tmp_path / "run")
    for folder, name in [("run", "report.html"), ("other", "config.json")]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).write_text("mine")
    with pytest.raises(InputError, match=r"config\.json"):
        trainer.save_model(str(tmp_path / "other"))
    with pytest.raises(SystemExit, match="not a report of ours"):
        main(["report", str(tmp_path / "run")])
    assert {(tmp_path / name).read_text() for name in ("run/report.html", "other/config.json")} == {"mine"}


@pytest.mark.parametrize("form", ["ours", "bin", "shards", "checkpoint"])
def test_the_starting_model_is_never_replaced(tmp_path, form):
    run = start = tmp_path / "run"
    finished(run)
    if form == "checkpoint":
        start = run / "checkpoint-2"
    elif form != "ours":
        stock, processor = BlipForConditionalGeneration.from_pretrained(run), opened(run)[1]
        del stock.config.multiloss
        run = start = tmp_path / "stock"
        stock.save_pretrained(run, max_shard_size="50KB" if form == "shards" else "1GB")
        processor.save_pretrained(run)
        if form == "bin":
            torch.save(load_file(run / "model.safetensors"), run / "pytorch_model.bin")
            (run / "model.safetensors").unlink()
    before = contents(run)
    (tmp_path / "link").symlink_to(run)

    with pytest.raises(InputError, match="would replace its own starting model"):
        finished(tmp_path / "link", start=opened(start), overwrite_output_dir=True)

    assert contents(run) == before


def test_a_recipes_data_is_never_replaced(tmp_path):
    finished(run := tmp_path / "run")
    write_scenes(tmp_path / "photos", {"train": 3})
    rows = [{"image": str(path), "caption": "red"} for path in tmp_path.rglob("*.png")]
    (data := run / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = shutil.copytree(run / "checkpoint-2", tmp_path / "start")
    flags = [
        f"--dataset_name={data}",
        f"--model_name_or_path={start}",
        f"--output_dir={run}",
        "--max_steps=1",
    ]
    with pytest.raises(SystemExit, match="would replace its own data"):
        caption.main([*flags, "--overwrite_output_dir", "--use_cpu"])


@pytest.mark.parametrize("step", [0, 1])
def test_an_earlier_result_survives_until_the_new_one_is_whole(tmp_path, step):
    finished(run := tmp_path / "run", max_steps=3, use_peft=True, write_report=True)
    earlier = contents(run)
    finished(tmp_path / "alone", seed=1)
    trainer = trainer_for(run, records(4), **SAVING, seed=1, overwrite_output_dir=True)
    trainer.add_callback(Interrupt(step))

    with pytest.raises(KeyboardInterrupt):
        trainer.train()

    left = contents(run)
    assert all(
        content in (left.get(name), left.get("_earlier_run" / name)) for name, content in earlier.items()
    )
    assert step or left == earlier
    finished(run, seed=1, **{"resume_from_checkpoint" if step else "overwrite_output_dir": True})
    assert contents(run).keys() == contents(tmp_path / "alone").keys()
    assert (run / "model.safetensors").read_bytes() == (tmp_path / "alone/model.safetensors").read_bytes()


def test_ctrl_c_at_any_moment_of_a_save_leaves_the_old_model_or_the_new_one(tmp_path, monkeypatch):
    trainer_for(tmp_path / "old", use_peft=True).save_model()
    chinese = [one | {"captions": ["狗"]} for one in records(2)]
    trainer = trainer_for(tmp_path / "new", chinese, start=tiny(seed=1), overwrite_output_dir=True)
    trainer.save_model()
    old, new, outcomes = contents(tmp_path / "old"), contents(tmp_path / "new"), set()

    for moment in count():
        calls, folder = count(), shutil.copytree(tmp_path / "old", tmp_path / str(moment))

        def interrupting(real, calls=calls, moment=moment):
            def call(*given, **options):
                if next(calls) == moment:
                    raise KeyboardInterrupt
                return real(*given, **options)

            return call

        with monkeypatch.context() as patching:
            for name in ("replace", "fsync"):
                patching.setattr(os, name, interrupting(getattr(os, name)))
            try:
                trainer.save_model(str(folder))
                break
            except KeyboardInterrupt:
                pass
        assert contents(folder) in (old, new)
        outcomes.add(contents(folder) == new)
    assert outcomes == {False, True}


def test_after_a_kill_between_two_renames_no_mixture_opens_and_the_next_run_finishes_the_save(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("old")
    code = """
import os, pathlib, sys
from hf_multiloss.common.staging import staged
replace = os.replace
os.replace = lambda old, new: (replace(old, new), "model" in pathlib.Path(new).name and os._exit(9))
with staged(pathlib.Path(sys.argv[1])) as stage:
    (stage / "config.json").write_text('{"multiloss": {}}')
    (stage / "model.safetensors").write_text("new")
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=False).returncode == 9
    assert not (tmp_path / "config.json").exists()

    with pytest.raises(InputError, match="already holds a run"):
        finished(tmp_path)

    assert contents(tmp_path) == {
        Path("config.json"): b'{"multiloss": {}}',
        Path("model.safetensors"): b"new",
    }


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_cannot_start_or_save_while_one_trains(tmp_path, overwrite):
    first, second = (
        trainer_for(tmp_path, records(4), max_steps=1, overwrite_output_dir=overwrite) for _ in "ab"
    )

    class Meanwhile(TrainerCallback):
        def on_step_begin(self, *_, **__):
            for attempt in (second.train, second.save_model):
                with pytest.raises(InputError, match="Another run is writing"):
                    attempt()

    first.add_callback(Meanwhile)
    assert first.train().global_step == 1


def test_a_run_that_ends_later_does_not_replace_the_model_of_one_that_ended_meanwhile(tmp_path):
    slow = trainer_for(tmp_path, records(4), max_steps=1)
    slow.train()
    finished(tmp_path, seed=1, save_strategy="no")
    saved = contents(tmp_path)

    with pytest.raises(InputError, match="holds another run"):
        slow.save_model()

    assert contents(tmp_path) == saved


def test_the_users_copy_of_the_weights_outlives_the_next_save(tmp_path):
    trainer = finished(tmp_path)
    copy = shutil.copy(tmp_path / "model.safetensors", tmp_path / "model-v1.safetensors")
    trainer.save_model()
    assert copy.exists()


def test_results_that_the_new_run_wrote_before_its_save_stay_and_the_old_ones_go(tmp_path):
    finished(tmp_path, write_report=True).save_state()
    trainer = trainer_for(tmp_path, records(4), **SAVING, overwrite_output_dir=True)
    trainer.train()
    trainer.save_state()
    trainer.save_model()
    assert [(tmp_path / name).exists() for name in ("trainer_state.json", "report.html")] == [True, False]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("part", ["model", "processing_class"])
def test_what_the_user_saved_of_this_run_is_not_taken_for_another(tmp_path, part, overwrite):
    trainer = trainer_for(tmp_path, records(4), **SAVING, overwrite_output_dir=overwrite)
    trainer.train()
    getattr(trainer, part).save_pretrained(tmp_path)
    trainer.save_model()
    assert (tmp_path / "checkpoint-2").exists() and opened(tmp_path)


def test_a_model_saved_after_an_early_ctrl_c_is_not_left_beside_the_old_runs_checkpoints(tmp_path):
    finished(tmp_path)
    trainer = trainer_for(tmp_path, records(4), max_steps=2, overwrite_output_dir=True)
    trainer.add_callback(Interrupt(1))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    assert not list(tmp_path.rglob("checkpoint-*"))

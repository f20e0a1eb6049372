import json
import shutil

import pytest

from hf_multiloss.ablation.settings import choose_settings
from hf_multiloss.experiment import results
from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import ablation, caption
from tests.tiny import tiny

FULL = {"lm": 1.0, "itc": 0.5, "itm": 0.25}


@pytest.fixture
def flags(tmp_path):
    write_scenes(tmp_path / "photos", {"train": 8, "validation": 3, "test": 3})
    for part in tiny():
        part.save_pretrained(tmp_path / "start")
    paths = [f"--dataset_name={tmp_path}/photos", f"--model_name_or_path={tmp_path}/start"]
    return [
        *paths,
        "--max_steps=2",
        "--max_new_tokens=4",
        "--write_report=false",
        "--use_cpu",
        "--do_predict",
    ]


def read(file):
    return json.loads(file.read_text())


def weights_of(settings):
    return [setting.flags[0].removeprefix("--loss_weights=") for setting in settings]


def test_each_loss_is_left_out_in_turn_or_every_subset_is_trained():
    usual = ["lm=1.0,itc=0.5,itm=0.25", "itc=0.5,itm=0.25", "lm=1.0,itm=0.25", "lm=1.0,itc=0.5"]
    assert weights_of(choose_settings(FULL, None, subsets=False)) == usual
    assert weights_of(choose_settings(FULL, None, subsets=True)) == [*usual, "itm=0.25", "itc=0.5", "lm=1.0"]


def test_an_ablation_is_the_recipes_runs_and_goes_on_where_it_stopped(tmp_path, flags, monkeypatch, capsys):
    out = tmp_path / "out"
    command = [*flags, f"--output_dir={out}", "--metrics=loss_lm", "--settings", "lm=2 --learning_rate 0.01"]
    other = out / "lm=2-learning_rate-0.01"
    with monkeypatch.context() as stopping, pytest.raises(SystemExit, match="130"):
        stopping.setattr(results, "_save", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        ablation.main([*command, "--seeds", "5"])
    ablation.main([*command, "--seeds", "5"])
    finished = (other / "seed-5/all_results.json").stat().st_mtime_ns
    ablation.main([*command, "--seeds", "5", "6"])

    assert read(out / "all/seed-5/ablation_run.json")["resumed"]
    assert (other / "seed-5/all_results.json").stat().st_mtime_ns == finished
    assert not list(out.rglob("checkpoint-*"))
    alone = ["--loss_weights=lm=2", "--learning_rate=0.01", "--seed=6", f"--output_dir={tmp_path}/alone"]
    caption.main([*flags, *alone])
    losses = [
        read(run / "all_results.json")["test_loss_lm"]
        for run in (*sorted(other.iterdir()), tmp_path / "alone")
    ]
    assert losses[0] != losses[1] == losses[2]
    text = (out / "table.md").read_text()
    assert f"| {(losses[0] + losses[1]) / 2:.3f} ± " in text.splitlines()[4]
    assert text in capsys.readouterr().out
    assert "lm=2-learning_rate-0.01/seed-5" in (out / "comparison.html").read_text()

    shutil.rmtree(out / "all")
    with pytest.raises(SystemExit, match="was trained with another --max_steps"):
        ablation.main([*command, "--seeds", "5", "--max_steps=3"])
    with pytest.raises(SystemExit, match="another --num_train_epochs"):  # the default, but not the demo's
        ablation.main([*command, "--seeds", "5", "--num_train_epochs=3"])
    assert not (out / "all").exists()
    ablation.main([*command, "--seeds", "5", "--max_steps=3", "--overwrite_output_dir"])
    assert read(other / "seed-5/trainer_state.json")["global_step"] == 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--settings", "no-itx"], 'cannot read "no-itx"'),
        (["--settings", "no-lm,itc,itm"], "some but not all"),
        (["--settings", ""], "cannot read"),
        (["--settings", "no-itc", "foo=1"], 'no loss is called "foo"'),
        (["--settings", "all --loss_balancing best"], "--loss_balancing is"),
        (["--settings", "all --prompt a/b", "all --prompt a-b"], "share a folder"),
        (["--loss_weights=lm=1"], "nothing to compare"),
        (["--loss_schedule=itm=1@9"], 'names "itm", which is not on'),
        (["--seed=42"], "give --seeds"),
        (["--push_to_hub"], "does not apply"),
    ],
)
def test_a_mistake_stops_it_before_any_run(tmp_path, more, message):
    with pytest.raises(SystemExit, match=message):
        ablation.main([f"--output_dir={tmp_path}/out", "--use_cpu", *more])
    assert not (tmp_path / "out").exists()

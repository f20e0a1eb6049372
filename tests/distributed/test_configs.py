"""The recipe under each file of `accelerate_configs`, on CPU processes."""

import json
import subprocess

import pytest
import yaml
from transformers import BlipForConditionalGeneration

from hf_multiloss.experiment.demo.scenes import write_scenes
from hf_multiloss.training.plan.losses import choose_losses
from recipes import caption
from tests.distributed.launching import ACCELERATE, HANG, ROOT, needs_deepspeed, port_flag, weights
from tests.tiny import tiny

pytestmark = needs_deepspeed
QUICK = ("multi_gpu", "zero3")
CONFIGS = [
    pytest.param(path, marks=[] if path.stem in QUICK else pytest.mark.full)
    for path in sorted((ROOT / "accelerate_configs").glob("*.yaml"))
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A folder with the start and a run in one process, and the flags that all runs share."""
    folder = tmp_path_factory.mktemp("plain")
    write_scenes(folder / "photos", {"train": 10, "validation": 3})
    model, processor = tiny()
    model.set_losses(choose_losses("caption", caption.parse_flags(["--use_cpu"])[1])[0])
    for part in (model, processor):
        part.save_pretrained(folder / "start")
    flags = [f"--dataset_name={folder}/photos", f"--model_name_or_path={folder}/start", "--use_cpu"]
    flags += ["--max_steps=3", "--learning_rate=1e-3", "--max_new_tokens=5", "--disable_tqdm=true"]
    caption.main([*flags, f"--output_dir={folder}/out", "--per_device_train_batch_size=4"])
    return folder, flags


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_config_gives_the_model_of_one_process(plain, tmp_path, config):
    folder, flags = plain
    settings = yaml.safe_load(config.read_text())
    processes, machines = min(2, settings["num_processes"]), settings.get("num_machines", 1)
    launcher = [*ACCELERATE, f"--config_file={config}", f"--num_processes={processes}", port_flag()]
    script = [caption.__file__, *flags, f"--output_dir={tmp_path}", "--gradient_accumulation_steps=2"]
    script += [f"--per_device_train_batch_size={2 // processes}"]
    if settings["mixed_precision"] == "fp16":
        refused = subprocess.run([*launcher, *script], capture_output=True, text=True, check=False)
        assert "error: fp16 has no effect on a CPU" in refused.stderr
        script += ["--fp16=false"]

    running = [subprocess.Popen([*launcher, f"--machine_rank={rank}", *script]) for rank in range(machines)]
    assert [machine.wait(HANG) for machine in running] == [0] * machines

    stage = settings.get("deepspeed_config", {}).get("zero_stage")
    facts = json.loads((tmp_path / "checkpoint-3/multiloss_run.json").read_text())["settings"]
    assert facts["ZeRO"] == (f"stage {stage} on {processes} processes" if stage else "off")
    assert len(list(tmp_path.glob("checkpoint-3/rng_state*"))) == processes
    goal = weights(folder / "out")
    assert (weights(tmp_path) - goal).norm() < 1e-4 * (goal - weights(folder / "start")).norm()
    assert (tmp_path / "predictions.jsonl").read_text() == (folder / "out/predictions.jsonl").read_text()
    _, loaded = BlipForConditionalGeneration.from_pretrained(tmp_path, output_loading_info=True)
    assert not loaded["missing_keys"]

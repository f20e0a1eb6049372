import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoProcessor, TrainerCallback

from hf_multiloss import InputError, Loss, MultiLossBlip, TrainingStopped
from tests.distributed.launching import HANG, ROOT, launch, needs_signals, weights
from tests.distributed.scenarios import build, train
from tests.tiny import records, three_losses, tiny, trainer_for

RUN = {"rounds": 2, "dropout": 0.1}


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_same_run(folder, unbroken):
    for saved in ("checkpoint-5", "."):
        assert torch.equal(weights(folder / saved), weights(unbroken / saved))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, **RUN)
    return folder


@needs_signals
def test_a_run_killed_while_it_writes_a_checkpoint_resumes_to_the_unbroken_weights(tmp_path, unbroken):
    run = tmp_path / "run"
    assert launch(tmp_path, [{"run": "die_while_saving", "folder": run, **RUN}]) == -signal.SIGKILL
    assert listing(run) == [".lock", "_writing", "checkpoint-2"]

    train(run, resume=str(run), **RUN)

    assert_same_run(run, unbroken)
    assert "_writing" not in listing(run)


@needs_signals
def test_sigterm_to_the_trainer_and_its_workers_saves_first(tmp_path):
    code = "import sys; from tests.distributed.scenarios import build; "
    code += "build(sys.argv[1], max_steps=9999, save_steps=9999, dataloader_num_workers=2, "
    code += "dataloader_persistent_workers=True).train()"
    command = [sys.executable, "-u", "-c", code, tmp_path]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if line.startswith("step 10/"))
        workers = run.children()
        for process in [*workers, run]:
            process.terminate()
        said = run.communicate(timeout=HANG)[0]

    assert len(workers) >= 2
    assert run.returncode == 143
    [checkpoint] = listing(tmp_path)
    assert f"saved step {checkpoint.removeprefix('checkpoint-')}." in said


@pytest.mark.parametrize("room", [0.5, 1.5], ids=["model", "optimizer"])
def test_a_full_disk_stops_the_run_and_loses_no_checkpoint(tmp_path, unbroken, room):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(TrainerCallback):
        def on_save(self, *_, **__):
            largest_file = int(room * (unbroken / "model.safetensors").stat().st_size)
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))

    trainer = build(tmp_path, save_total_limit=1, **RUN)
    trainer.add_callback(FillDisk)
    try:
        with pytest.raises(TrainingStopped, match="Is the disk full"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(tmp_path) == ["checkpoint-2"]

    train(tmp_path, resume=True, **RUN)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("step", [4, 5])
def test_resuming_near_or_at_the_end_takes_no_extra_step(tmp_path, unbroken, step):
    train(tmp_path, resume=str(unbroken / f"checkpoint-{step}"), **RUN)
    assert torch.equal(weights(tmp_path), weights(unbroken))
    assert "checkpoint-6" not in listing(tmp_path)


def test_heads_stay_new_when_the_model_is_loaded_from_the_checkpoint(tmp_path, unbroken):
    checkpoint = unbroken / "checkpoint-2"
    start = MultiLossBlip.from_pretrained(checkpoint), AutoProcessor.from_pretrained(checkpoint)
    train(tmp_path, resume=str(checkpoint), start=start, **RUN)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"per_device_train_batch_size": 2}, "images per step = 6, not 4"),
        ({"seed": 1}, "seed = 42, not 1"),
        ({"use_peft": True}, "LoRA = 'off', not 'rank 16"),
        ({"freeze_vision": True}, "trained parameters"),
        ({"prompt": "a"}, "prompt"),
        ({"loss_weights": "lm=1,itc=1,itm=1"}, "losses"),
        ({"loss_weights": "lm=1"}, "losses"),
    ],
)
def test_resuming_another_run_is_refused(tmp_path, unbroken, change, message):
    with pytest.raises(InputError, match=message):
        build(tmp_path, **RUN, **change).train(str(unbroken))


def test_an_adapter_resumes_only_onto_its_own_starting_model(tmp_path):
    train(tmp_path, use_peft=True, max_steps=2)
    merged = MultiLossBlip.from_pretrained(tmp_path), tiny()[1]
    for start in (merged, tiny(seed=1)):
        with pytest.raises(InputError, match="starting weights"):
            build(tmp_path, use_peft=True, start=start).train(True)


def test_a_moved_run_still_ends_with_its_best_model(tmp_path):
    train(tmp_path / "old", **RUN)
    shutil.move(tmp_path / "old", moved := tmp_path / "new")
    best = weights(moved)
    assert not torch.equal(best, weights(moved / "checkpoint-5"))
    train(moved, resume=True, **RUN)
    assert torch.equal(weights(moved), best)


def test_a_run_killed_before_its_first_checkpoint_starts_again(tmp_path, unbroken):
    (tmp_path / "_writing").mkdir()
    train(tmp_path, resume=str(tmp_path), **RUN)
    assert_same_run(tmp_path, unbroken)


def test_calling_train_again_keeps_the_checkpoints(tmp_path):
    trainer = build(tmp_path, max_steps=2)
    trainer.train()
    with pytest.raises(InputError, match="already holds a run"):
        trainer.train()
    assert listing(tmp_path) == ["checkpoint-2"]


class Breaks(Loss):
    """In the given steps its value is NaN, or only its gradient."""

    def __init__(self, steps, value=True):
        super().__init__()
        self.steps, self.value, self.step = steps, value, 0

    def start_step(self, model):
        self.step += 1

    def forward(self, features):
        zero = 0 * features.text_embeds.sum()
        if self.step not in self.steps:
            return zero
        return zero * torch.nan if self.value else zero.sqrt()


def run_with(folder, loss, steps):
    options = {"max_steps": steps, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    return trainer_for(folder, records(4), losses=three_losses() | {"odd": loss}, **options)


@pytest.mark.parametrize("steps", [5, 50])
def test_a_loss_that_stays_non_finite_is_named_and_the_last_good_checkpoint_kept(tmp_path, steps):
    trainer = run_with(tmp_path, Breaks(range(3, 100)), steps)
    with pytest.raises(TrainingStopped, match='The loss "odd" was not finite'):
        trainer.train()
    assert listing(tmp_path) == ["checkpoint-2"]
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_gradient_that_stays_non_finite_stops_the_run(tmp_path):
    with pytest.raises(TrainingStopped, match="The gradient was not finite for 30 steps"):
        run_with(tmp_path, Breaks(range(100), value=False), 50).train()


@pytest.mark.parametrize("value", [True, False])
def test_a_few_bad_steps_are_skipped_and_the_run_goes_on(tmp_path, value):
    run_with(tmp_path, Breaks({2, 3, 4, 6, 7, 8}, value), 10).train()
    assert weights(tmp_path / "checkpoint-10").isfinite().all()

"""pytest tests/gpu -s. They need no network, and neither `datasets`, `evaluate` nor `deepspeed`."""

import gc
import statistics

import pytest
import torch

from hf_multiloss.training.hardware.device import GIB
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.random_data import processor, random_records
from tests.tiny import labelled, questions, records, tiny_dual, trainer_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CAP = 14.5 * GIB  # what a process can use of a 16 GB T4


@pytest.mark.parametrize("task", ["caption", "retrieval", "vqa", "dual_encoder"])
def test_200_fp16_steps_stay_near_an_fp32_run(tmp_path, task):
    data = {"vqa": questions, "dual_encoder": labelled}.get(task, records)(64)
    curves = {}
    for fp16 in (False, True):
        options = {"max_steps": 200, "logging_steps": 20, "learning_rate": 1e-3, "fp16": fp16, "bf16": False}
        options |= {"itc_momentum": 0.9, "itc_queue_size": 16} if task == "retrieval" else {}
        start = tiny_dual() if task == "dual_encoder" else None
        trainer = trainer_for(tmp_path / str(fp16), data, data[:12], task, start, use_cpu=False, **options)
        trainer.train()
        assert (trainer.accelerator.scaler is not None) == fp16
        curves[fp16] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert curves[False][-1] < 0.85 * curves[False][0]
    assert statistics.mean(curves[True][-3:]) == pytest.approx(statistics.mean(curves[False][-3:]), rel=0.05)


@pytest.fixture
def train_under_cap(tmp_path):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, CAP / total))

    def train(size, images, captions, **options):
        """The peak in bytes, and the arguments that the trainer settled on."""
        gc.collect()
        torch.cuda.empty_cache()
        options |= {"per_device_train_batch_size": images, "max_steps": 8, "fp16": True, "use_cpu": False}
        start, data = (full_size_blip(size), processor()), random_records(2 * images, captions)
        trainer = trainer_for(tmp_path, data, data[:8], start=start, **options)
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
        assert trainer.optimizer.state, "every step overflowed, so the optimizer's memory was never needed"
        print(f"{size}, {options}: {torch.cuda.max_memory_allocated() / GIB:.1f} GB")
        return torch.cuda.max_memory_allocated(), trainer.args

    yield train
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_default_command_fits_16_gb(train_under_cap):
    peak, args = train_under_cap("large", 8, 5)
    assert peak < CAP
    assert args.records_per_step == 8


def test_base_fits_32_pairs_in_one_micro_batch_and_checkpointing_saves_30_percent(train_under_cap):
    unfitted = {"memory_limit_gb": 1000}  # so that only the cap can stop it
    plain, _ = train_under_cap("base", 32, 1, **unfitted)
    checkpointed, _ = train_under_cap("base", 32, 1, activation_checkpointing=True, **unfitted)
    assert checkpointed < 0.7 * plain < 0.7 * CAP

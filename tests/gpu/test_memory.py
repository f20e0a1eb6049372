"""Runs fit the card."""

import json
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch

from hf_multiloss import LanguageModelingLoss
from hf_multiloss.common.errors import InputError
from hf_multiloss.training.hardware.device import GIB, free_device_bytes, release_cached_memory
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.photos import photo
from tests.benchmarks.random_data import processor, random_records
from tests.gpu.card import SIMULATOR, capped, needs_card, slow_when_simulated
from tests.tiny import records, tiny, trainer_for

pytestmark = needs_card
T4 = 14.5 * GIB  # what a process can use of a 16 GB card


@contextmanager
def on_16_gb(title):
    release_cached_memory()
    with capped(T4), patch.object(SIMULATOR.card, "multiplies", False) if SIMULATOR else nullcontext():
        yield
    print(f"{title}: {torch.cuda.max_memory_allocated() / GIB:.1f} GB")


@slow_when_simulated
def test_the_default_command_fits_16_gb(tmp_path):
    pytest.importorskip("datasets")
    from recipes import caption

    for part in (full_size_blip("large", losses=["lm"]), processor()):
        part.save_pretrained(tmp_path / "start")
    (photos := tmp_path / "photos").mkdir()
    rng, steps = np.random.default_rng(0), 2 if SIMULATOR else 20
    for number, record in enumerate(random_records(24 if SIMULATOR else 100, 5)):
        photo((640, 480), rng).save(photos / f"{number}.jpg")
        with (photos / "metadata.jsonl").open("a") as lines:
            print(json.dumps({"file_name": f"{number}.jpg", "captions": record["captions"]}), file=lines)
    flags = {"model_name_or_path": tmp_path / "start", "dataset_name": photos, "output_dir": tmp_path / "run"}

    with on_16_gb("The default command"):
        caption.main(
            [f"--{name}={value}" for name, value in (flags | {"max_steps": steps, "fp16": 1}).items()]
        )

    history = json.loads((tmp_path / "run/trainer_state.json").read_text())["log_history"]
    assert history[-1]["step"] == steps
    assert all(np.isfinite(entry["grad_norm"]) for entry in history if "grad_norm" in entry)
    assert torch.cuda.max_memory_allocated() > 7 * GIB, "the optimizer's memory was never needed"


@slow_when_simulated
def test_base_fits_32_pairs_in_one_micro_batch_and_checkpointing_saves_30_percent(tmp_path):
    def peak(**options):
        options |= {"per_device_train_batch_size": 32, "max_steps": 2, "fp16": True, "use_cpu": False}
        options |= {"memory_limit_gb": 1000, "monitor_steps": 0}  # so that only the cap can stop it
        with on_16_gb(f"Base on 32 pairs, {options}"):
            trainer = trainer_for(
                tmp_path, random_records(64, 1), start=(full_size_blip(), processor()), **options
            )
            trainer.train()
        assert trainer.optimizer.state, "every step overflowed, so the optimizer's memory was never needed"
        return torch.cuda.max_memory_allocated()

    assert peak(activation_checkpointing=True) < 0.7 * peak() < 0.7 * T4


def test_what_others_hold_is_not_free_and_what_the_model_holds_is():
    model, _ = tiny()
    release_cached_memory()
    before = torch.cuda.memory_allocated()
    with capped(before + GIB):
        others = torch.zeros(2**26, dtype=torch.uint8, device="cuda")
        assert free_device_bytes(model.cuda()) == pytest.approx(GIB - others.nbytes, abs=2**16)


class Hungry(LanguageModelingLoss):
    """Fails on more than two images, as a library would that allocates for itself."""

    def __init__(self, message):
        super().__init__()
        self.message = message

    def forward(self, features):
        if len(features.batch["pixel_values"]) > 2:
            raise RuntimeError(self.message)
        return super().forward(features)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
    ],
)
def test_another_librarys_lack_of_memory_makes_the_batch_smaller(tmp_path, message):
    args = trainer_for(tmp_path, records(8), None, {"lm": Hungry(message)}, use_cpu=False).args
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (2, 4)


def test_any_other_error_is_passed_on(tmp_path):
    with pytest.raises(RuntimeError, match="shapes differ") as raised:
        trainer_for(tmp_path, records(8), None, {"lm": Hungry("shapes differ")}, use_cpu=False)
    assert not isinstance(raised.value, InputError)

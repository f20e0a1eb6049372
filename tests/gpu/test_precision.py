"""A card computes what a CPU does, in each precision."""

import statistics

import pytest
import torch
from transformers import TrainerCallback

from hf_multiloss import LanguageModelingLoss, Predictor
from hf_multiloss.common.errors import TrainingStopped
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.objective.step import Step
from tests.gpu.card import needs_card, slow_when_simulated
from tests.tiny import gradients, labelled, questions, records, shaken, tiny, tiny_dual, trainer_for

pytestmark = needs_card
DATA = {"caption": records, "retrieval": records, "vqa": questions, "dual_encoder": labelled}
PLAIN = {"use_cpu": False, "fp16": False, "bf16": False, "monitor_steps": 0}


def start_for(task):
    return tiny_dual() if task == "dual_encoder" else tiny()


@pytest.mark.parametrize("task", DATA)
def test_the_gradient_is_the_cpus(tmp_path, task):
    trainer = trainer_for(tmp_path, DATA[task](8), None, task, start_for(task), **PLAIN)
    model, batch, found = shaken(trainer.model).train(), trainer.data_collator(DATA[task](8)), []
    for device in map(torch.device, ("cuda", "cpu")):
        model.to(device).zero_grad()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            model(**upload_batch(batch, device), place=Step([batch], seed=0).places[0]).loss.backward()
        found.append({name: value.cpu() for name, value in gradients(model).items()})
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert not any(
        value.any() for name, value in found[0].items() if "key.bias" in name and task == "caption"
    )


def loss_curves(folder, task, steps):
    """In fp32 and in fp16, with ten points each."""
    for fp16 in (False, True):
        options = PLAIN | {"max_steps": steps, "logging_steps": steps // 10, "fp16": fp16}
        options |= {"learning_rate": 1e-3, "dataloader_num_workers": 0}
        options |= {"itc_momentum": 0.9, "itc_queue_size": 16} if task == "retrieval" else {}
        trainer = trainer_for(folder / str(fp16), DATA[task](64), None, task, start_for(task), **options)
        trainer.train()
        assert (trainer.accelerator.scaler is not None) == fp16
        yield [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("task", DATA)
def test_the_first_fp16_steps_follow_an_fp32_run(tmp_path, task):
    fp32, fp16 = loss_curves(tmp_path, task, 10)
    assert fp16 == pytest.approx(fp32, rel=0.05)


@slow_when_simulated
@pytest.mark.parametrize("task", DATA)
def test_200_fp16_steps_stay_near_an_fp32_run(tmp_path, task):
    fp32, fp16 = loss_curves(tmp_path, task, 200)
    assert fp32[-1] < 0.85 * fp32[0]
    assert statistics.mean(fp16[-3:]) == pytest.approx(statistics.mean(fp32[-3:]), rel=0.05)


class Overflowing(LanguageModelingLoss):
    """Its value is finite, and its gradient is too large for fp16."""

    overflows = False

    def forward(self, features):
        return super().forward(features) * (1e12 if self.overflows else 1)


class OverflowAt(TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_begin(self, args, state, control, model, **_):
        model.losses["lm"].overflows = state.global_step + 1 in self.steps


def overflowing_trainer(folder, steps):
    options = {"max_steps": 4, "warmup_steps": 0, "learning_rate": 1e-3, "logging_steps": 1, "fp16": True}
    trainer = trainer_for(folder, records(8), None, {"lm": Overflowing()}, use_cpu=False, **options)
    trainer.add_callback(OverflowAt(steps))
    return trainer


def test_only_a_step_that_overflows_is_skipped_and_the_schedule_waits_for_it(tmp_path):
    trainer = overflowing_trainer(tmp_path, steps=[2])
    trainer.train()

    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    assert rates == pytest.approx([1e-3, 0.75e-3, 0.75e-3, 0.5e-3])
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {3}


def test_a_run_that_only_overflows_gets_advice_that_suits_the_card(tmp_path):
    advice = "--bf16" if torch.cuda.get_device_capability() >= (8, 0) else "--fp16 False"
    with pytest.raises(TrainingStopped, match=f"{advice} in place of fp16"):
        overflowing_trainer(tmp_path, steps=range(5)).train()


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_a_predictor_computes_in_half_precision_unless_told(precision):
    model, processor = tiny()
    types = set()
    model.text_decoder.cls.predictions.register_forward_hook(lambda *call: types.add(call[2].dtype))

    Predictor(model.cuda(), processor, precision).caption(records(1)[0]["image"], max_new_tokens=2)

    half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    assert types == {torch.float32 if precision else half}

"""The host keeps ahead of the card."""

from contextlib import ExitStack

import pytest
from transformers import TrainerCallback

from hf_multiloss.experiment.demo import scenes
from hf_multiloss.experiment.demo.models import tiny_blip
from tests.gpu.card import SIMULATOR, needs_card, needs_simulator, noting_waits
from tests.tiny import labelled, questions, records, tiny_dual, trainer_for

pytestmark = needs_card


class SecondStep(TrainerCallback):
    """From the end of the first step to its own end, so with the loading and without a log."""

    def __init__(self, watch):
        self._watch, self._stack = watch, ExitStack()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.seen = self._stack.enter_context(self._watch())
        else:
            self._stack.close()
            control.should_training_stop = True


def watched_step(watch, folder, data, *task_and_start, **options):
    options |= {"max_steps": 9, "logging_first_step": False, "monitor_steps": 0, "head_fit_images": 0}
    trainer = trainer_for(folder, data, None, *task_and_start, use_cpu=False, **options)
    trainer.add_callback(step := SecondStep(watch))
    trainer.train()
    return step.seen


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("caption", {}),
        ("caption", {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 2}),
        ("caption", {"gradient_accumulation_steps": 2, "freeze_vision": True}),
        ("caption", {"use_peft": True, "activation_checkpointing": True, "loss_balancing": "uncertainty"}),
        ("retrieval", {"itc_queue_size": 16, "itc_alpha": 0.4, "itc_alpha_warmup_steps": 5}),
        ("vqa", {}),
        ("dual_encoder", {}),
    ],
    ids=str,
)
def test_a_step_waits_three_times_at_most_and_twice_for_each_further_micro_batch(tmp_path, task, options):
    data = {"vqa": questions, "dual_encoder": labelled}.get(task, records)(32)
    start = tiny_dual() if task == "dual_encoder" else None

    waits = watched_step(noting_waits, tmp_path, data, task, start, **options)

    assert 0 < len(waits) <= 3 + 2 * (options.get("gradient_accumulation_steps", 1) - 1), waits


@needs_simulator
def test_a_step_of_twelve_layers_has_few_launches_and_cudnn_plans_for_no_text(tmp_path, monkeypatch):
    monkeypatch.setattr(SIMULATOR.card, "name", "H100")
    start = tiny_blip(scenes.WORDS, image_size=24, width=32, layers=12)

    counts = watched_step(SIMULATOR.counting, tmp_path, records(16), "caption", start)

    assert 3000 < counts.launches.total() <= 4300, counts.launches
    assert [calls for (kernel, _), calls in counts.attention.items() if kernel == "cudnn"] == [12]


@pytest.mark.parametrize(("given", "has_workers"), [(None, True), (0, False)])
def test_workers_load_the_images_unless_told(tmp_path, given, has_workers):
    trainer = trainer_for(tmp_path, records(8), use_cpu=False, dataloader_num_workers=given)
    assert (trainer.get_train_dataloader().num_workers > 0) == has_workers

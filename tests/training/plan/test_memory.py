import re

import pytest
import torch

from hf_multiloss import ImageTextCollator, InputError
from hf_multiloss.experiment.demo.scenes import WORDS
from hf_multiloss.training.hardware.device import GIB
from hf_multiloss.training.plan import memory as planning
from hf_multiloss.training.plan.memory import PeakMemory, activation_bytes, state_bytes
from tests.distributed.launching import weights
from tests.distributed.scenarios import build, train
from tests.tiny import records, tiny, trainer_for


def test_the_peak_counts_live_storage_once():
    old = torch.zeros(5000)
    with PeakMemory() as memory:
        first = torch.ones(1000)
        view, second = first[:10], first + 1
        old.add_(1)
        del first, second
        third = torch.ones(1500)  # beside `first`, which the view keeps alive
    assert memory.peak == view.untyped_storage().nbytes() + third.nbytes == 4 * 2500


def test_the_state_is_what_a_real_optimizer_holds():
    model, _ = tiny()
    model.vision_model.requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    sum(weight.sum() for weight in trained).backward()
    optimizer = torch.optim.AdamW(trained)
    optimizer.step()
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    held = [*model.parameters(), *(weight.grad for weight in trained), *moments]
    assert state_bytes(model) == sum(tensor.nbytes for tensor in held)


def test_a_tighter_limit_brings_checkpointing_then_smaller_micro_batches_and_the_same_model(tmp_path, capsys):
    def plan(limit, **options):
        args = build(tmp_path / "plan", memory_limit_gb=limit, **options).args
        return (
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            args.activation_checkpointing,
        )

    limit, plans = 9e6 / GIB, {}
    with pytest.raises(InputError, match=r"needs at least .* Try --use_peft"):
        while True:
            plans[plan(limit)] = limit
            limit *= 0.95
    assert list(plans)[:2] == [(6, 1, False), (6, 1, True)]
    assert list(plans) == sorted(plans, key=lambda plan: -plan[0])
    assert {size * rounds for size, rounds, _ in plans} == {6}
    tightest = list(plans)[-1]
    assert tightest[0] < 6
    assert re.search(f"batch_size {tightest[0]} .* A step still has 6 images", capsys.readouterr().out)
    assert plan(plans[6, 1, True], activation_checkpointing=False)[::2] in [
        (3, False),
        (2, False),
        (1, False),
    ]
    with pytest.raises(InputError, match="needs at least"):
        plan(plans[tightest], exact_accumulation=False)

    build(tmp_path / "start").save_model()
    train(tmp_path / "free")
    train(tmp_path / "tight", memory_limit_gb=plans[tightest])
    start, free, tight = (weights(tmp_path / name) for name in ("start", "free", "tight"))
    assert (tight - free).norm() < 1e-4 * (free - start).norm()


def test_the_trial_covers_distinct_texts_when_the_longest_ones_repeat(tmp_path, monkeypatch):
    tail, peaks = " ".join(WORDS[:9]), []
    first_words = sorted(WORDS, key=len)
    distinct = [one | {"captions": [f"{word} {tail}" for word in first_words[:5]]} for one in records(2)]
    repeated = [one | {"captions": [f"{first_words[-1]} {tail}"] * 5} for one in records(2, seed=1)]
    monkeypatch.setattr(
        planning, "activation_bytes", lambda *given: peaks.append(activation_bytes(*given)) or 0
    )

    options = {"memory_limit_gb": 1, "per_device_train_batch_size": 2, "loss_weights": "lm=1"}
    trainer = trainer_for(tmp_path, distinct + repeated, **options)

    collate = ImageTextCollator(trainer.processing_class)
    light, heavy = (
        activation_bytes(trainer.model, collate(one), "no", False) for one in (repeated, distinct)
    )
    assert light < heavy <= peaks[0]

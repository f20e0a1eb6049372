"""Reusing a frozen tower's features saves passes, and changes no result."""

import pytest
from transformers import TrainerCallback

from tests.tiny import labelled, tiny, tiny_dual, trainer_for

DATA = [one for n, one in enumerate(labelled(16)) if n % 4 != 3]  # 12 distinct images
TRAIN = [one | {"image_id": n} for n, one in enumerate(DATA[:8])]
VALIDATION = [one | {"image_id": n} for n, one in enumerate(DATA[8:])]  # other images under the same ids


def run(folder, start=None, losses="caption", callback=None, **options):
    """The losses that were logged, and the number of images that the tower encoded."""
    start, encoded = start or tiny(), []
    next(start[0].vision_model.children()).register_forward_hook(
        lambda _, __, output: encoded.append(len(output))
    )
    settings = {"freeze_vision": True, "augment": False, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings |= {"eval_strategy": "epoch", "monitor_steps": 0, "learning_rate": 1e-3, "head_fit_images": 0}
    trainer = trainer_for(folder, TRAIN, VALIDATION, losses, start, **settings | options)
    if callback:
        trainer.add_callback(callback)
    trainer.train()
    logs = trainer.state.log_history
    return [one[name] for one in logs for name in ("loss", "eval_loss") if name in one], sum(encoded)


ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
TRIAL = 2  # of whether training mode changes the tower
BASELINE = len(VALIDATION)  # the starting model is scored first


@pytest.mark.parametrize(
    ("options", "without", "with_reuse"),
    [
        ({}, 3 * 12, 12 + TRIAL),
        ({"augment": True}, 3 * 12, 3 * 8 + 4 + TRIAL),
        ({"augment": True, **ACCUMULATING}, 3 * (2 * 8 + 4), 3 * 8 + 4 + TRIAL),
        ({"monitor_steps": 1, "use_peft": True}, 3 * (2 * 8 + 4), 12 + TRIAL),
        ({"monitor_steps": 1, "augment": True}, 3 * (2 * 8 + 4), 3 * 8 + 4 + TRIAL),
        ({"freeze_vision": False}, 3 * 12, 3 * 12),
    ],
    ids=str,
)
def test_three_epochs_encode_each_view_once(tmp_path, options, without, with_reuse):
    plain, reusing = (run(tmp_path, feature_cache_gb=size, **options) for size in (0, 1))
    assert (plain[1], reusing[1]) == (BASELINE + without, BASELINE + with_reuse)
    assert reusing[0] == pytest.approx(plain[0], rel=1e-4)


def test_the_memory_bound_holds(tmp_path):
    one_image = (1 + 3 * 3) * 32 * 4
    _, encoded = run(tmp_path, feature_cache_gb=5.5 * one_image / 2**30)
    assert encoded == BASELINE + 12 + 2 * (12 - 5) + TRIAL


def test_no_features_outlive_training(tmp_path):
    options = {"freeze_vision": True, "augment": False, "eval_strategy": "epoch", "num_train_epochs": 1}
    trainer = trainer_for(tmp_path, TRAIN, VALIDATION, **options)
    trainer.train()
    trainer.model.vision_model.post_layernorm.weight.data.neg_()

    found = trainer.evaluate()["eval_loss"]

    fresh = trainer_for(tmp_path, None, VALIDATION, start=(trainer.model, trainer.processing_class))
    assert found == pytest.approx(fresh.evaluate()["eval_loss"], rel=1e-6)


class Thaw(TrainerCallback):
    def on_epoch_end(self, *_, model, optimizer, **__):
        if not next(model.vision_model.parameters()).requires_grad:
            optimizer.param_groups[0]["params"] += model.vision_model.requires_grad_().parameters()


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"start": tiny(dropout=0.3)},
        lambda: {"start": tiny_dual(), "losses": "dual_encoder", "freeze_batch_norm": False},
        lambda: {"start": tiny_dual(), "losses": "dual_encoder"},
        lambda: {"callback": Thaw},
    ],
    ids=["dropout", "live batch norm", "frozen batch norm", "thawed in mid-run"],
)
def test_no_stale_features_are_used(tmp_path, make):
    plain, reusing = (run(tmp_path, feature_cache_gb=size, **make())[0] for size in (0, 1))
    assert reusing == pytest.approx(plain, rel=1e-4)

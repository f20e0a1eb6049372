"""What users know from stock `Trainer` works here too."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from hf_multiloss import ImageTextCollator, InputError, MultiLossArguments, MultiLossTrainer
from tests.distributed.launching import ROOT, needs_signals
from tests.tiny import records, three_losses, tiny, trainer_for

QUIET = {"use_cpu": True, "disable_tqdm": True, "write_report": False, "max_steps": 2, "max_new_tokens": 12}


def trainer_with(folder, arguments=(), train=None, **options):
    model, processor = tiny()
    args = MultiLossArguments(str(folder), **QUIET | dict(arguments))
    model = None if "model_init" in options else model
    return MultiLossTrainer(model, args, None, train or records(8), records(3, seed=1), processor, **options)


def test_compute_metrics_may_give_numpy_and_torch_numbers_under_any_name(tmp_path):
    def compute_metrics(_):
        return {
            "eval_x": np.float32(0.5),
            "y": torch.tensor(2),
            "each": np.array([0.25, 1]),
            "n": np.int64(3),
        }

    trainer = trainer_with(tmp_path, {"metric_for_best_model": "eval_x"}, compute_metrics=compute_metrics)
    trainer.train()
    trainer.create_model_card()

    saved = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    expected = {"eval_x": 0.5, "eval_y": 2, "eval_each_0": 0.25, "eval_each_1": 1, "eval_n": 3}
    assert expected.items() <= saved["log_history"][-1].items()
    assert "| x | 0.500 |" in (tmp_path / "README.md").read_text()


def test_the_rate_and_decay_of_optimizer_cls_and_kwargs_count(tmp_path):
    own = torch.optim.SGD, {"lr": 0.25, "weight_decay": 0.5}
    trainer = trainer_with(tmp_path, optimizer_cls_and_kwargs=own)
    groups = trainer.create_optimizer().param_groups
    assert {(one["lr"], one["weight_decay"]) for one in groups} == {
        (0.25, 0.5),
        (0.25, 0),
        (1e-3, 0.5),
        (1e-3, 0),
    }
    with pytest.raises(InputError, match="Give one"):
        trainer_with(tmp_path, {"learning_rate": 0.1}, optimizer_cls_and_kwargs=own)


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 0.2},
        {"itc_queue_size": 8},
        {"learn_temperature": False},
        {"label_smoothing_factor": 0.0},
    ],
    ids=str,
)
def test_a_presets_flag_is_refused_beside_the_users_own_losses(tmp_path, given):
    with pytest.raises(InputError, match=f"--{next(iter(given))} sets a preset"):
        trainer_with(tmp_path, given, losses=three_losses())


def test_each_train_with_model_init_is_the_run_of_a_fresh_model(tmp_path):
    data = [one | {"captions": ["red 狗"]} for one in records(8)]  # so that the vocabulary grows each time
    plain = trainer_with(tmp_path / "plain", train=data, losses=three_losses())
    plain.train()
    again = {"overwrite_output_dir": True}
    trainer = trainer_with(tmp_path, again, data, losses=three_losses(), model_init=lambda: tiny()[0])
    for _ in range(2):
        trainer.train()
        torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_each_trial_of_a_search_is_the_run_with_its_flags(tmp_path):
    choices = [
        {"learning_rate": 1e-2, "per_device_train_batch_size": 2},
        {"learning_rate": 1e-4, "loss_weights": "lm=1", "use_peft": True},
    ]
    expected = []
    for number, choice in enumerate(choices):
        plain = trainer_with(tmp_path / str(number), choice)
        plain.train()
        expected.append(plain.state.log_history[-2]["eval_loss_lm"])
    trainer = trainer_with(tmp_path / "search", model_init=lambda: tiny()[0])

    best = trainer.hyperparameter_search(lambda trial: choices[trial.number], n_trials=2)

    assert (int(best.run_id), best.objective) == (np.argmin(expected), min(expected))
    for number, loss in enumerate(expected):
        state = json.loads((tmp_path / f"search/run-{number}/checkpoint-2/trainer_state.json").read_text())
        assert state["log_history"][-1]["eval_loss_lm"] == loss


@pytest.mark.parametrize("best", [1e-2, 1e-4])
def test_after_a_search_the_values_that_the_user_sets_are_trained_with(tmp_path, best):
    plain = trainer_with(tmp_path / "plain", {"learning_rate": best})
    plain.train()
    trainer = trainer_with(tmp_path / "search", model_init=lambda: tiny()[0])
    trainer.hyperparameter_search(lambda trial: {"learning_rate": (1e-2, 1e-4)[trial.number]}, n_trials=2)

    trainer.args.learning_rate = best
    trainer.train()

    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_compute_loss_works_outside_train(tmp_path):
    trainer = trainer_for(tmp_path, loss_weights="lm=2")
    batch = ImageTextCollator(trainer.processing_class)(records(3))
    assert trainer.compute_loss(trainer.model, batch) == 2 * trainer.model(**batch).losses["lm"]


def test_after_ctrl_c_evaluate_reranks(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = trainer_for(tmp_path, records(4), records(3), "retrieval")
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert "eval_reranked_mean_recall" in trainer.evaluate()


class Noisy:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return records(1)[0] | {"noise": (random.random(), np.random.rand(), torch.rand(()).item())}


def test_workers_draw_by_the_seed_the_process_and_the_epoch(tmp_path, monkeypatch):
    def noise(seed=1, process=0, epoch=0):
        trainer = trainer_for(
            tmp_path, Noisy(), seed=seed, dataloader_num_workers=1, per_device_train_batch_size=1
        )
        with monkeypatch.context() as patching:
            patching.setattr(MultiLossArguments, "process_index", process)
            patching.setattr(MultiLossArguments, "world_size", 2)
            loader = trainer.get_train_dataloader()
        loader.set_epoch(epoch)
        return next(iter(loader))["fields"][0]["noise"]

    assert noise() == noise()
    assert (
        len({value for one in (noise(), noise(seed=2), noise(process=1), noise(epoch=1)) for value in one})
        == 12
    )


@needs_signals
def test_workers_of_a_fork_server_end_with_the_program(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
if __name__ == "__main__":
    from tests.tiny import records, trainer_for
    workers = dict(dataloader_num_workers=1, dataloader_persistent_workers=True)
    workers |= dict(dataloader_multiprocessing_context="forkserver")
    trainer = trainer_for({str(tmp_path / "out")!r}, records(4), **workers)
    batches = iter(trainer.get_train_dataloader())
    next(batches)
""")
    subprocess.run([sys.executable, script], check=True, timeout=120)

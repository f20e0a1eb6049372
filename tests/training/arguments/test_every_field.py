"""Every field of `TrainingArguments` works, or is refused. A field that a new release adds fails here."""

import json
import logging
from dataclasses import fields

import pytest
import torch
import transformers
from transformers import TrainingArguments

from hf_multiloss import InputError, MultiLossArguments
from tests.distributed.launching import ROOT
from tests.tiny import records, trainer_for

FIELDS = {field.name for field in fields(TrainingArguments) if field.init}
BASE = {
    "max_steps": 3,
    "per_device_train_batch_size": 3,
    "loss_weights": "lm=1",
    "learning_rate": 1e-2,
    "max_new_tokens": 2,
    "warmup_steps": 0,
    "logging_steps": 1,
}
REFUSED = {
    "auto_find_batch_size": True,
    "average_tokens_across_devices": False,
    "batch_eval_metrics": True,
    "bf16_full_eval": True,
    "dataloader_in_order": False,
    "ddp_static_graph": True,
    "debug": "underflow_overflow",
    "do_train": False,
    "enable_jit_checkpoint": True,
    "eval_accumulation_steps": 2,
    "eval_do_concat_batches": False,
    "fp16_full_eval": True,
    "fsdp": True,
    "fsdp_config": {"version": 2},
    "include_for_metrics": ["loss"],
    "include_num_input_tokens_seen": "all",
    "label_names": ["x"],
    "length_column_name": "size",
    "liger_kernel_config": {"rope": True},
    "neftune_noise_alpha": 5.0,
    "optim_target_modules": ["query"],
    "parallelism_config": object(),
    "remove_unused_columns": True,
    "train_sampling_strategy": "sequential",
    "use_cache": True,
    "use_liger_kernel": True,
}
# Each gives other weights than `BASE` with the rest of its row does.
CHANGES_THE_MODEL = {
    "adam_beta1": [0.5],
    "adam_beta2": [0.5],
    "adam_epsilon": [1e-2],
    "bf16": [True],
    "data_seed": [1],
    "dataloader_drop_last": [True],
    "gradient_accumulation_steps": [2],
    "label_smoothing_factor": [0.0],
    "learning_rate": [1e-3],
    "lr_scheduler_type": ["constant"],
    "max_grad_norm": [1e-9],
    "max_steps": [2],
    "lr_scheduler_kwargs": [{"num_cycles": 0.1}, {"lr_scheduler_type": "cosine"}],
    "num_train_epochs": [1, {"max_steps": -1}],
    "optim": ["sgd"],
    "optim_args": ["momentum=0.9", {"optim": "sgd"}],
    "per_device_train_batch_size": [2],
    "seed": [1],
    "warmup_steps": [2],
    "weight_decay": [0.5],
}
# Together they leave the weights as they are.
CHANGES_NO_RESULT = {
    "accelerator_config": {"non_blocking": True},
    "activation_checkpointing": True,
    "activation_checkpointing_kwargs": {"preserve_rng_state": True},
    "dataloader_multiprocessing_context": None,
    "dataloader_num_workers": 1,
    "dataloader_persistent_workers": True,
    "dataloader_pin_memory": False,
    "dataloader_prefetch_factor": 3,
    "ddp_broadcast_buffers": False,
    "ddp_bucket_cap_mb": 1,
    "ddp_find_unused_parameters": False,
    "ddp_timeout": 60,
    "do_eval": True,
    "eval_use_gather_object": True,
    "local_rank": 0,
    "log_level_replica": "error",
    "log_on_each_node": False,
    "logging_nan_inf_filter": True,
    "per_device_eval_batch_size": 1,
    "project": "p",
    "run_name": "r",
    "restore_callback_states_from_checkpoint": True,
    "save_on_each_node": True,
    "tf32": False,
    "torch_empty_cache_steps": 1,
    "trackio_bucket_id": "b",
    "trackio_space_id": "s",
    "trackio_static_space_id": "t",
}
TESTED_BELOW = {
    "eval_delay",
    "eval_on_start",
    "eval_steps",
    "eval_strategy",
    "full_determinism",
    "ignore_data_skip",
    "load_best_model_at_end",
    "log_level",
    "logging_first_step",
    "logging_steps",
    "logging_strategy",
    "prediction_loss_only",
    "save_only_model",
    "save_steps",
    "save_strategy",
    "save_total_limit",
    "skip_memory_metrics",
}
TESTED_IN = {
    "training/arguments/test_arguments.py": "fp16 gradient_checkpointing gradient_checkpointing_kwargs",
    "training/hardware/test_compiling.py": "torch_compile torch_compile_backend torch_compile_mode",
    "training/test_trainer.py": "metric_for_best_model report_to",
    "distributed/scenarios.py": "ddp_backend deepspeed greater_is_better",
    "experiment/test_recipe.py": "do_predict output_dir resume_from_checkpoint use_cpu",
    "tiny.py": "disable_tqdm",
    "publishing/pushing.py": "hub_model_id hub_token push_to_hub",
    "publishing/test_pushing.py": "hub_private_repo hub_strategy",
    "publishing/test_safe_defaults.py": "hub_always_push hub_revision",
}


def known(options):
    """Less the fields that the installed release lacks."""
    return {
        name: value for name, value in options.items() if hasattr(MultiLossArguments, name) or name in FIELDS
    }


def trained(folder, validation=None, resume=None, **options):
    trainer = trainer_for(folder, records(7), validation, **BASE | options)
    trainer.train(resume)
    return trainer


def weights_of(folder, **options):
    return torch.cat([weight.flatten() for weight in trained(folder, **options).model.parameters()])


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return weights_of(tmp_path_factory.mktemp("usual"))


def test_no_field_is_left_out():
    elsewhere = {name for names in TESTED_IN.values() for name in names.split()}
    for file, names in TESTED_IN.items():
        assert [name for name in names.split() if name not in (ROOT / "tests" / file).read_text()] == []
    assert FIELDS - {*REFUSED, *CHANGES_THE_MODEL, *CHANGES_NO_RESULT, *TESTED_BELOW, *elsewhere} == set()


@pytest.mark.parametrize("name", sorted(FIELDS & REFUSED.keys()))
def test_a_field_that_cannot_work_is_refused(name):
    with pytest.raises(InputError, match=f"--{name} does not apply"):
        MultiLossArguments(use_cpu=True, **{name: REFUSED[name]})


@pytest.mark.parametrize(
    "config",
    [{"split_batches": True}, {"dispatch_batches": True}, {"gradient_accumulation_kwargs": {"num_steps": 2}}],
)
def test_accelerate_may_not_deal_the_records(config):
    with pytest.raises(InputError, match="in --accelerator_config does not apply"):
        MultiLossArguments(use_cpu=True, accelerator_config=config)


@pytest.mark.parametrize("mode", ["FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"])
def test_a_launcher_config_that_shards_in_another_way_is_refused(monkeypatch, mode):
    monkeypatch.setenv(f"ACCELERATE_USE_{mode}", "true")
    with pytest.raises(InputError, match="launcher's config asks for"):
        MultiLossArguments(use_cpu=True)


@pytest.mark.parametrize("name", CHANGES_THE_MODEL)
def test_a_field_of_the_optimisation_changes_the_weights(tmp_path, usual, name):
    value, *rest = CHANGES_THE_MODEL[name]
    without = weights_of(tmp_path, **rest[0]) if rest else usual
    assert not torch.equal(weights_of(tmp_path, **dict(*rest) | {name: value}), without)


def test_the_other_fields_of_a_run_leave_the_weights_as_they_are(tmp_path, usual):
    torch.testing.assert_close(weights_of(tmp_path, **known(CHANGES_NO_RESULT)), usual)


def steps_with(trainer, key):
    return [entry["step"] for entry in trainer.state.log_history if key in entry]


def test_the_fields_of_logging_evaluating_and_saving_do_what_they_say(tmp_path):
    options = {"max_steps": 6, "logging_strategy": "steps", "logging_steps": 3, "logging_first_step": False}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "eval_delay": 3, "eval_on_start": True}
    options |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 3, "save_only_model": True}
    options |= {"prediction_loss_only": True, "skip_memory_metrics": False, "load_best_model_at_end": False}

    trainer = trained(tmp_path, records(2), **options)

    assert [steps_with(trainer, key) for key in ("loss", "eval_loss", "eval_cider")] == [
        [3, 6],
        [0, 4, 6],
        [],
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"checkpoint-{step}" for step in (4, 5, 6)]
    assert not list(tmp_path.rglob("optimizer.pt"))
    assert "train_mem_cpu_alloc_delta" in trainer.state.log_history[-1]


def test_ignore_data_skip_starts_the_epoch_again(tmp_path):
    trained(tmp_path / "run", save_strategy="steps", save_steps=1, save_total_limit=None)
    logs = json.loads((tmp_path / "run/checkpoint-3/trainer_state.json").read_text())["log_history"]
    losses = [
        trained(
            tmp_path, resume=str(tmp_path / "run/checkpoint-1"), ignore_data_skip=skips
        ).state.log_history[1]["loss"]
        for skips in (False, True)
    ]
    assert losses[0] == logs[1]["loss"] != losses[1]


def test_the_fields_that_set_the_process_up_reach_it(tmp_path):
    level = transformers.logging.get_verbosity()
    try:
        trainer = trained(tmp_path, full_determinism=True, log_level="error", max_steps=1)
        assert torch.are_deterministic_algorithms_enabled()
        assert transformers.logging.get_verbosity() == logging.ERROR
        assert trainer.state.global_step == 1
    finally:
        torch.use_deterministic_algorithms(False)
        transformers.logging.set_verbosity(level)

"""What each process and worker gets."""

from types import SimpleNamespace
from unittest.mock import PropertyMock, patch

import pytest

from hf_multiloss import MultiLossArguments
from hf_multiloss.training.hardware import device
from tests.tiny import records, trainer_for


@pytest.mark.parametrize(("processes", "batch_size"), [(8, 8), (16, 8), (32, 8), (3, 8), (2, 32)])
def test_every_process_evaluates_in_every_round(tmp_path, processes, batch_size):
    trainer = trainer_for(tmp_path, records(4), per_device_eval_batch_size=batch_size)
    with (
        patch.object(MultiLossArguments, "world_size", PropertyMock(return_value=processes)),
        patch.object(MultiLossArguments, "process_index", PropertyMock(return_value=processes - 1)),
    ):
        batches = list(trainer.get_test_dataloader(records(64)))
    assert not any(batch["filler"] for batch in batches)
    assert max(len(batch["pixel_values"]) for batch in batches) <= batch_size


@pytest.mark.parametrize(("megabytes", "workers"), [(64, 0), (300, 2), (8000, 4)])
def test_workers_fit_the_shared_memory(monkeypatch, tmp_path, megabytes, workers):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=megabytes * 2**20))
    monkeypatch.setattr(device, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(device, "cores_per_process", lambda: 16)
    assert device.loading_workers(8) == workers

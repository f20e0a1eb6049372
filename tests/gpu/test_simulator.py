"""The simulated card refuses what CUDA refuses, and waits where CUDA waits. A real card checks that."""

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.common.transfers import on_host, upload_batch
from tests.gpu.card import needs_card, noting_waits

pytestmark = needs_card
HOST, ROWS = torch.arange(16.0).view(4, 4), torch.tensor([0, 2])
REFUSED = {
    "add": lambda x: x + HOST,
    "cat": lambda x: torch.cat([x, HOST]),
    "numpy": lambda x: x.numpy(),
    "index of a host tensor": lambda x: HOST[ROWS.cuda()],
    "index_select": lambda x: x.index_select(0, ROWS),
    "embedding": lambda x: F.embedding(ROWS, x),
    "generator": lambda x: torch.rand(2, device="cuda", generator=torch.Generator()),
}
WAITS = {
    "host scalar": (lambda x: x * torch.tensor(2.0), 0),
    "pinned upload": (lambda x: HOST.pin_memory().cuda(non_blocking=True), 0),
    "upload": (lambda x: HOST.cuda(), 1),
    "host index": (lambda x: x[ROWS], 1),
    "boolean mask": (lambda x: x[x > 0], 1),
    "item": (lambda x: x.sum().item(), 1),
    "nonzero": (lambda x: x.nonzero(), 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_mixed_devices_are_refused(name):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cpu"):
        REFUSED[name](HOST.cuda())


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_noted(name):
    (work, expected), on_card = WAITS[name], HOST.cuda()
    with noting_waits() as waits:
        work(on_card)
    assert len(waits) == expected


def test_ids_come_back_without_a_wait_until_they_are_changed():
    with noting_waits() as waits:
        ids = upload_batch({"ids": ROWS}, torch.device("cuda"))["ids"]
        assert on_host(ids).tolist() == [0, 2]
    assert not waits
    assert on_host(ids.add_(1)).tolist() == [1, 3]

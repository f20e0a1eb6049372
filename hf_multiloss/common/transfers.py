"""Moving tensors to the device without making the host wait for it.

The host runs ahead of a GPU until it reads from it, or uploads from memory that is not pinned. So whatever
decides a shape (ids, masks and rows) is worked out on the host, and only the result is sent.
"""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        # Contiguous, since pinning copies into the same strides, and an expanded tensor's overlap.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_batch(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Its ids, masks and rows keep their originals, for `on_host`."""

    def send(tensor: Tensor) -> Tensor:
        sent = upload(tensor, device)
        if tensor.is_cpu and not (sent.is_cpu or sent.is_floating_point() or sent.is_inference()):
            vars(sent)["original"] = tensor, sent._version
        return sent

    return recursively_apply(send, dict(batch))


def on_host(tensor: Tensor) -> Tensor:
    """With no wait, if it comes from `upload_batch` and has not been changed."""
    original, version = vars(tensor).get("original", (None, None))
    return original if original is not None and version == tensor._version else tensor.cpu()


def rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, for rows on the host. Its backward pass is two kernels, where indexing would sort."""
    return table.index_select(0, upload(rows, table.device))

"""Attention by the kernel that is fastest for the device and precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

# On a CPU the fused kernel is no faster in bf16 than in fp32, while matrix products are three times as fast.
UNFUSED_ON_CPU = {torch.bfloat16}
SCORES_AT_ONCE = 2**22  # about what the cache holds


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """As `F.scaled_dot_product_attention`, on (groups, heads, tokens, width / heads), with a boolean mask."""
    if dropout or not _is_unfused(queries):
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal=causal)
    groups, heads, rows, width = queries.shape
    if causal:
        mask = torch.ones(rows, keys.shape[2], dtype=torch.bool).tril()
    size = max(1, SCORES_AT_ONCE // (heads * rows * keys.shape[2]))
    parts = [queries * width**-0.5, keys, values]
    if mask is not None:
        parts.append(torch.where(mask, 0, -torch.inf).to(queries.dtype).expand(groups, 1, rows, -1))
    pieces = zip(*(part.split(size) for part in parts), strict=True)
    # Joined with the heads innermost, which is how every caller goes on.
    return torch.cat([_unfused(*piece).transpose(1, 2) for piece in pieces]).transpose(1, 2)


def for_many_looks(keys: Tensor) -> Tensor:
    """Keys or values, laid out so that `attend` need not copy them each time."""
    return keys.contiguous() if _is_unfused(keys) else keys


def _is_unfused(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in UNFUSED_ON_CPU


def _unfused(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    scores = queries @ keys.mT
    return (scores if bias is None else scores + bias).softmax(-1) @ values

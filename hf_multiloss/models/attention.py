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
    """As `F.scaled_dot_product_attention`, on (groups, heads, tokens, width / heads)."""
    is_plain = mask is None and not (causal or dropout)
    if not (is_plain and queries.is_cpu and queries.dtype in UNFUSED_ON_CPU):
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal=causal)
    groups = max(1, SCORES_AT_ONCE // (queries[0, ..., 0].numel() * keys.shape[2]))
    scaled = queries * queries.shape[-1] ** -0.5
    pieces = zip(scaled.split(groups), keys.split(groups), values.split(groups), strict=True)
    return torch.cat([(some @ seen.mT).softmax(-1) @ held for some, seen, held in pieces])

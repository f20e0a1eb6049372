"""Attention by the kernel that is fastest for the device and precision."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_multiloss.common.precision import computing_type
from hf_multiloss.common.transfers import upload

# On a CPU the fused kernel is no faster in bf16 than in fp32, while matrix products are three times as fast.
UNFUSED_ON_CPU = {torch.bfloat16}
SCORES_AT_ONCE = 2**22  # about what the cache holds

# From the H100 on torch prefers cuDNN, which makes a plan for each new shape.
WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MASK_ALIGNMENT = 16  # of the rows, for the memory-efficient kernel


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    shapes_repeat: bool = False,
) -> Tensor:
    """As `F.scaled_dot_product_attention`, on (groups, heads, tokens, width / heads)."""
    if dropout or not _is_unfused(queries):
        with nullcontext() if shapes_repeat or not queries.is_cuda else sdpa_kernel(WITHOUT_PLANS):
            return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal=causal)
    groups, heads, rows, width = queries.shape
    if causal:
        mask = torch.ones(rows, keys.shape[2], dtype=torch.bool).tril()
    size = max(1, SCORES_AT_ONCE // (heads * rows * keys.shape[2]))
    parts = [queries * width**-0.5, keys, values]
    if mask is not None:
        bias = mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf)
        parts.append(bias.to(queries.dtype).expand(groups, 1, rows, -1))
    pieces = zip(*(part.split(size) for part in parts), strict=True)
    # Joined with the heads innermost, which is how every caller goes on.
    return torch.cat([_unfused(*piece).transpose(1, 2) for piece in pieces]).transpose(1, 2)


def key_bias(is_real: Tensor, tokens: Tensor) -> Tensor:
    """A mask for `attend` from (groups, keys) on the host, in a form that no layer has to convert or pad."""
    columns = is_real.shape[1]
    bias = F.pad(torch.where(is_real, 0, -torch.inf), (0, -columns % MASK_ALIGNMENT))
    return upload(bias.to(computing_type(tokens)), tokens.device)[:, None, None, :columns]


def for_many_looks(keys: Tensor) -> Tensor:
    """Keys or values, laid out so that `attend` need not copy them each time."""
    return keys.contiguous() if _is_unfused(keys) else keys


def _is_unfused(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in UNFUSED_ON_CPU


def _unfused(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    scores = queries @ keys.mT
    return (scores if bias is None else scores + bias).softmax(-1) @ values

"""Cross-attention with no keys or values: their weights act on the queries and on the mixed patches.

An image has hundreds of patches, so for one short text that is about a quarter of the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.processes import is_alone
from hf_multiloss.models.layers.linear import Linear

# It equals the arithmetic of projecting when an image has as many queries as a head has features. Its narrow
# products are slower, so it is used up to this share of that.
FOLDING_SHARE = 0.375


def can_fold(queries: Tensor, key: Any, value: Any) -> bool:
    # Only a call of the module applies an adapter, or gathers a weight under ZeRO-3.
    are_plain = all(type(layer) is Linear and not hasattr(layer.weight, "ds_id") for layer in (key, value))
    # The choice depends on a process's own texts, and changes the order in which gradients arrive. ZeRO-2
    # adds the processes' gradients up in that order.
    is_safe = not torch.is_grad_enabled() or is_alone()
    return are_plain and is_safe and queries.shape[2] <= FOLDING_SHARE * queries.shape[3]


def attend_folded(queries: Tensor, source: Tensor, key: Any, value: Any) -> Tensor:
    """`queries` and the result are (groups, heads, rows, width / heads), `source` (groups, patches, any)."""
    weights = key.weight, value.weight, key.bias, value.bias
    to_keys, to_values, key_bias, value_bias = (one.unflatten(0, (queries.shape[1], -1)) for one in weights)
    probes = torch.einsum("ghqd,hdw->ghqw", queries * queries.shape[-1] ** -0.5, to_keys)
    mixed = (probes.flatten(1, 2) @ source.mT).softmax(-1) @ source
    values = torch.einsum("ghqw,hdw->ghqd", mixed.view_as(probes), to_values)
    # The keys' bias cancels in the softmax. It gets a gradient of zero, as it does when it is projected.
    return values + (value_bias + 0 * key_bias)[:, None].to(values.dtype)

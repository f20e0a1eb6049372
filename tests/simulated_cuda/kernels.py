"""Every operator for the card: checked as CUDA checks it, counted, and computed on the host."""

import math
import warnings

import torch
from torch import Tensor

from tests.simulated_cuda.counts import note_attention, note_launch, note_wait
from tests.simulated_cuda.device import card, shim

aten, Key, GPU = torch.ops.aten, torch._C.DispatchKey, torch.device("cuda", 0)
SHAPE_DEPENDS_ON_VALUES = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "bincount",
    "equal", "unique_consecutive", "unique_dim_consecutive",
}  # fmt: skip
INDEXING = {"index", "_index_put_impl_", "index_put_"}
HALF_PRODUCTS = {"mm", "addmm", "bmm", "convolution", "convolution_backward"}
FREE = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
TAKES_HOST_SCALAR = {
    "fill_",
    "masked_fill_",
    "index_fill_",
    "floor_divide",
    "floor_divide_",
    "_foreach_mul_",
    "_foreach_add_",
}
generator = torch.Generator()


def _other(tensor):
    return shim.alias(tensor._cdata)


def _each(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _each(one)


def _map(change, value):
    if isinstance(value, Tensor):
        return change(value)
    return type(value)(_map(change, one) for one in value) if isinstance(value, list | tuple) else value


def _to_host(tensor):
    return _other(tensor) if tensor.is_cuda else tensor


def _to_card(tensor):
    if card.held + tensor.untyped_storage().nbytes() > card.share * card.total:
        raise torch.OutOfMemoryError("CUDA out of memory (simulated).")
    made = _other(tensor)
    card.peak = max(card.peak, card.held)
    return made


def _mixed(op, argument):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
        f"(`{argument}` of {op}, simulated)"
    )


def _check(op, name, given):
    for argument, value in given:
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu' (simulated)")
        for tensor in _each(value):
            if name in INDEXING and argument.name == "indices":
                if not tensor.is_cuda:
                    note_wait("upload of an index")
                elif tensor.dtype == torch.bool and not _is_masked_fill(name, given):
                    note_wait("boolean mask")
            elif not tensor.is_cuda:
                may = torch.Tag.pointwise in op.tags or name in TAKES_HOST_SCALAR or argument.name == "values"
                if tensor.ndim or not may or (argument.alias_info and argument.alias_info.is_write):
                    raise _mixed(op, argument.name)
    values = {argument.name: value for argument, value in given}
    if name in SHAPE_DEPENDS_ON_VALUES or (name == "repeat_interleave" and values.get("output_size") is None):
        note_wait("item" if name == "_local_scalar_dense" else name)
    is_isin = name == "isin" and all(isinstance(one, Tensor) for _, one in given[:2])
    if is_isin and given[1][1].numel() >= int(10 * given[0][1].numel() ** 0.145):
        note_wait("isin")  # torch then sorts, and calls unique
    if (
        name == "native_layer_norm"
        and values["weight"] is not None
        and values["weight"].dtype != values["input"].dtype
    ):
        raise RuntimeError("expected scalar type Half but found Float (simulated)")
    if name in ("mm", "bmm", "addmm") and not given[0][1].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for integers (simulated)')


def _is_masked_fill(name, given):
    return name != "index" and given[2][1].numel() == 1 and not given[2][1].is_cuda


def _compute(op, name, args, kwargs):
    if name in ("mm", "addmm") and not card.multiplies and "out" not in kwargs:
        return args[-1].new_zeros(len(args[-2]), args[-1].shape[1])
    if name.startswith("_scaled_dot_product_flash") and not card.multiplies:
        if name.endswith("backward"):
            return tuple(map(torch.zeros_like, args[1:4]))
        return torch.zeros_like(args[0]), torch.zeros(args[0].shape[:3])
    if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float, which only CUDA has
        return op(args[0].float(), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data") and args[0].dtype != args[3]:
        return op(*args[:3], args[0].dtype).to(args[3])
    if (
        name in HALF_PRODUCTS
        and "out" not in kwargs
        and {one.dtype for one in _each(args)} == {torch.float16}
    ):
        # Summed in fp32, as on tensor cores. On a CPU that is also far faster.
        result = op(*_map(lambda one: one.float() if one.dtype == torch.float16 else one, args), **kwargs)
        return _map(Tensor.half, result)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    on_host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(on_host)


def _kernel(op):
    name, schema = op._schema.name.split("::")[1], op._schema.arguments
    by_name = {argument.name: argument for argument in schema}
    takes_numbers = torch._C._should_allow_numbers_as_tensors(
        name.removesuffix("_")
    ) or torch._C._should_allow_numbers_as_tensors(name)

    def run(*args, **kwargs):
        if not takes_numbers:  # a Python number that C++ had wrapped
            args = [
                torch.tensor(one) if isinstance(one, int | float) and str(argument.type) == "Tensor" else one
                for argument, one in zip(schema, args, strict=False)
            ]
        given = [*zip(schema, args, strict=False), *((by_name[key], value) for key, value in kwargs.items())]
        _check(op, name, given)
        if name not in FREE and not (name == "zero_" and args[0].numel() == 0):
            is_list = name.startswith(("_foreach", "_fused", "_amp_foreach"))
            note_launch(
                str(op), math.ceil(len(args[0]) / (36 if "_fused" in name else 110)) if is_list else 1
            )
        written = {
            id(t) for one, value in given if one.alias_info and one.alias_info.is_write for t in _each(value)
        }
        pairs = []

        def to_host(tensor):
            host = _to_host(tensor)
            if id(tensor) in written:
                pairs.append((tensor, host))
            return host

        args, kwargs = _map(to_host, list(args)), {key: _map(to_host, value) for key, value in kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        result = _compute(op, name, args, kwargs)
        for tensor, host in pairs:
            if (tensor.shape, tensor.stride(), tensor.data_ptr()) != (
                host.shape,
                host.stride(),
                host.data_ptr(),
            ):
                shim.point_at(tensor._cdata, host._cdata)
        back = {id(host): tensor for tensor, host in pairs}
        return _map(lambda host: back[id(host)] if id(host) in back else _to_card(host), result)

    return run


def _copy(target, source, non_blocking=False):
    if target.is_cuda != source.is_cuda and target.numel() and not non_blocking:
        note_wait("upload" if target.is_cuda else "download")
    if target.numel():
        note_launch("aten.copy_.default")
    if not source.is_meta:
        _to_host(target).copy_(_to_host(source))
    return target


def _attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """One fused kernel, after the work that torch does on a mask."""
    tensors = [one for one in (query, key, value, attn_mask) if one is not None]
    if not all(one.is_cuda for one in tensors) or len({one.dtype for one in tensors[:3]}) > 1:
        raise RuntimeError("Expected query, key, value and mask on one device, and of one dtype (simulated)")
    major, is_half = card.capability[0], query.dtype != torch.float32
    if any(one.stride(-1) != 1 for one in tensors) or (query.dtype == torch.bfloat16 and major < 8):
        backend = "math"
    elif major >= 9 and is_half and torch.backends.cuda.cudnn_sdp_enabled():
        backend = "cudnn"
    else:
        backend = "flash" if major >= 8 and is_half and attn_mask is None else "efficient"
    needs_gradient = torch.is_grad_enabled() and query.requires_grad
    shape = (tuple(query.shape[:3]), key.shape[2], attn_mask is not None, is_causal, needs_gradient)
    note_attention(backend, shape)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(
                attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=GPU)
            )
        if attn_mask.shape[-1] % 8:
            attn_mask = torch.nn.functional.pad(attn_mask, (0, 8))[..., :-8]
    if dropout_p:
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


_library = torch.library.Library("aten", "IMPL")
ONLY_METADATA = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
WHOLE = ("convolution", "convolution_backward")  # composite, but one cuDNN call


def _register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        if not full.startswith("aten::"):
            continue
        name, _, overload = full[6:].partition(".")
        if not (
            has(full, "CPU")
            or (name in WHOLE and not overload)
            or (name.startswith("_foreach") and overload != "out")
        ):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if name in ONLY_METADATA:
            _library.impl(op, lambda *args, op=op, **kwargs: op._op_dk(Key.CPU, *args, **kwargs), "CUDA")
        else:
            _library.impl(op, _kernel(op), "CUDA")
    _library.impl("copy_", _copy, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)


def install():
    with warnings.catch_warnings(action="ignore"):  # about overriding
        _register()

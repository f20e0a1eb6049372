"""Forward and backward passes beside stock BLIP, and what they keep for the backward pass."""

import statistics
from functools import partial
from unittest.mock import patch

import torch
from accelerate.utils import send_to_device
from transformers import BlipForConditionalGeneration

from hf_multiloss.models.layers import linear
from hf_multiloss.training.hardware.device import compile_layers
from tests.benchmarks.arithmetic import best_rate, with_operations
from tests.benchmarks.full_size import caption_batch, full_size_blip
from tests.benchmarks.stock import StockBaseline, as_stock, captioning_loss, with_the_same_negatives
from tests.benchmarks.timing import DEVICE, Row, in_turns

MKL = "fp32 on MKL"  # as on a processor that is not AMD's
TYPES = {"fp32": torch.float32, MKL: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
THREE, LM = ("lm", "itc", "itm"), ("lm",)
NAMES = {THREE: "Three-loss", LM: "LM-only"}
# By layers and losses: images, captions each, and the target in each precision.
ON_CPU = {
    (4, THREE): [
        (6, 1, {"fp32": 1.6, MKL: 1.6, "bf16": 1.4}),
        (3, 5, {"fp32": 5.5, "bf16": 5.5}),
        (2, 1, {"fp32": None, "bf16": None}),
        (12, 1, {"bf16": None}),
    ],
    (4, LM): [(6, 1, {"fp32": 1.2, MKL: 1.2, "bf16": 1.0})],
    (12, THREE): [(6, 1, {"fp32": None, "bf16": None}), (3, 5, {"bf16": None})],
    (12, LM): [(6, 1, {"bf16": None})],
}
MOST_SAVED = {(6, 1, "fp32"): 0.5, (3, 5, "fp32"): 0.17}
PASSES = 3  # the backward pass does twice the arithmetic of the forward one


def rows(options):
    for (layers, losses), shapes in (ON_CPU if DEVICE.type == "cpu" else _on_gpu()).items():
        yield from _rows_of_model(options.layers or layers, losses, shapes, options)


def _rows_of_model(layers, losses, shapes, options):
    ours = full_size_blip("base", layers, losses).to(DEVICE)
    stock = StockBaseline(ours) if losses == THREE else as_stock(BlipForConditionalGeneration, ours)
    stock_losses = stock.to(DEVICE).train() if losses == THREE else partial(captioning_loss, stock)
    if options.compile:
        compile_layers(ours)
    precisions = {name for *_, targets in shapes for name in targets if name != MKL or linear.USE_ONEDNN}
    for precision in precisions:
        with _kernels(precision):
            _check_same_gradient(ours, stock, stock_losses, TYPES[precision])

    for images, captions, targets in shapes:
        batch = send_to_device(caption_batch(images, captions, options.seed), DEVICE)
        operations = _check_same_losses(ours, stock_losses, batch)
        sides = (stock, partial(stock_losses, batch)), (ours, partial(_our_losses, ours, batch))
        for precision in filter(precisions.__contains__, targets):
            dtype, target = TYPES[precision], targets[precision]
            work = f"{layers} layers, {images} x {captions}, {precision}"
            work += ", only ours compiled" * options.compile
            steps = [partial(_step, *side, dtype) for side in sides]
            with _kernels(precision):
                times, notes = _time(steps, operations, images * captions, dtype, options)
            yield Row(f"{NAMES[losses]} step, {work}", *times, target, notes=notes)
            if target and losses == THREE and precision != MKL:
                saved = ([_saved_megabytes(*side, dtype)] for side in sides)
                most = MOST_SAVED.get((images, captions, precision))
                yield Row(f"Saved activations, {work}", *saved, most and 1 / most, "MB")


def _kernels(precision):
    return patch.object(linear, "USE_ONEDNN", linear.USE_ONEDNN and precision != MKL)


def _on_gpu():
    half = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # The stock side decides what fits.
    one, five = (32, 8) if torch.cuda.get_device_properties(DEVICE).total_memory > 38e9 else (10, 2)
    return {
        (12, THREE): [(one, 1, {half: 2.0}), (five, 5, {half: 5.5}), (4, 1, {half: None})],
        (12, LM): [(one, 1, {half: 1.5}), (4, 1, {half: None})],
    }


def _our_losses(model, batch):
    return model(**batch).losses


@torch.no_grad()
def _check_same_losses(ours, stock_losses, batch):
    """Gives the operations of each side's forward pass."""
    place, draw = with_the_same_negatives(batch)
    extra = [draw] * isinstance(stock_losses, StockBaseline)
    with torch.compiler.set_stance("force_eager"), _without_tf32():
        theirs, stock_operations = with_operations(lambda: stock_losses(batch, *extra))
        mine, our_operations = with_operations(lambda: ours(**batch, place=place).losses)
    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=0)
    return stock_operations, our_operations


def _check_same_gradient(ours, stock, stock_losses, dtype):
    """By the kernels that are timed. Of LM alone, since rounding may draw other negatives."""
    batch, found = send_to_device(caption_batch(2, 1), DEVICE), []
    for model, losses_of in (stock, stock_losses), (ours, partial(_our_losses, ours)):
        with _without_tf32():
            with _autocast(dtype):
                scaled = 1024 * losses_of(batch)["lm"]  # or fp16 would underflow
            found += torch.autograd.grad(scaled, model.vision_model.embeddings.patch_embedding.weight)
    assert torch.dist(*found) < (1e-3 if dtype == torch.float32 else 0.1) * found[0].norm()


def _without_tf32():
    """A GPU uses it for convolutions by default."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def _autocast(dtype):
    is_half = dtype != torch.float32
    return torch.autocast(DEVICE.type, dtype if is_half else None, enabled=is_half)


def _step(model, losses_of, dtype):
    with _autocast(dtype):
        total = sum(losses_of().values())
    total.backward()
    model.zero_grad()


def _time(steps, operations, pairs, dtype, options):
    if DEVICE.type == "cuda" or options.compile:
        in_turns(*steps, rounds=2)
    elif dtype != torch.float32:  # oneDNN makes its kernels at the first call of each shape
        in_turns(*steps, rounds=1)
    times = in_turns(*steps, options.rounds)
    median, (stock_operations, our_operations) = statistics.median(times[1]), operations
    peak = options.peak_tflops * 1e12 if options.peak_tflops else best_rate(dtype)
    notes = (
        f"{stock_operations / our_operations:.2f}x less arithmetic, "
        f"at {PASSES * our_operations / median / peak:.0%} of peak; {pairs / median:.1f} pairs/s"
    )
    if DEVICE.type == "cuda":
        stock_peak, our_peak = map(_peak_gigabytes, steps)
        notes += f"; {our_peak:.1f} GB beside the weights, and stock {stock_peak:.1f}"
    return times, notes


def _peak_gigabytes(step):
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - held) / 2**30


def _saved_megabytes(model, losses_of, dtype):
    """What the forward pass keeps for backward, without the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), _autocast(dtype):
        losses_of()
    return sum(size for address, size in saved.items() if address not in weights) / 1e6

"""Forward and backward passes beside stock BLIP, and what they keep for the backward pass."""

import statistics
from functools import partial

import torch
from accelerate.utils import send_to_device
from transformers import BlipForConditionalGeneration

from tests.benchmarks.arithmetic import best_rate, operations
from tests.benchmarks.full_size import caption_batch, full_size_blip
from tests.benchmarks.stock import StockBaseline, as_stock, both_with_the_same_negatives, captioning_loss
from tests.benchmarks.timing import DEVICE, Row, in_turns, on_this_device

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
NAMES = {FP32: "fp32", BF16: "bf16", FP16: "fp16"}
THREE, LM = ("lm", "itc", "itm"), ("lm",)
# By layers and losses: images, captions each, and the target in each precision.
ON_CPU = {
    (4, THREE): [
        (6, 1, {FP32: 1.6, BF16: 1.4}),
        (3, 5, {FP32: 5.5, BF16: 5.5}),
        (2, 1, {FP32: None, BF16: None}),
        (16, 1, {BF16: None}),
    ],
    (4, LM): [(6, 1, {FP32: 1.2, BF16: 1.0})],
    (12, THREE): [(6, 1, {FP32: None, BF16: None}), (3, 5, {BF16: None})],
    (12, LM): [(6, 1, {FP32: None, BF16: None})],
}
MOST_SAVED = {(6, 1): 0.5, (3, 5): 0.17}


def rows(options):
    for (layers, losses), shapes in (ON_CPU if DEVICE.type == "cpu" else _on_gpu()).items():
        ours = full_size_blip("base", options.layers or layers, losses).to(DEVICE)
        stock = StockBaseline(ours) if losses == THREE else as_stock(BlipForConditionalGeneration, ours)
        stock_losses = stock.to(DEVICE).train() if losses == THREE else partial(captioning_loss, stock)
        if options.compile:
            ours.compile_layers()
        for images, captions, targets in shapes:
            batch = send_to_device(caption_batch(images, captions, options.seed), DEVICE)
            _check_same_losses(ours, stock_losses, batch)
            sides = (stock, partial(stock_losses, batch)), (ours, partial(_our_losses, ours, batch))
            shape = f"{len(ours.vision_model.encoder['layers'])} layers, {images} x {captions}"
            for dtype, target in targets.items():
                work = f"{'Three-loss' if losses == THREE else 'LM-only'} step, {shape}, {NAMES[dtype]}"
                steps = [partial(_step, *side, dtype) for side in sides]
                yield _time(work, steps, target, images * captions, dtype, options)
                if target and losses == THREE:
                    stock_saved, saved = ([_saved_megabytes(*side, dtype)] for side in sides)
                    most = MOST_SAVED.get((images, captions)) if dtype == FP32 else None
                    work = f"Saved activations, {shape}, {NAMES[dtype]}"
                    yield Row(work, stock_saved, saved, most and 1 / most, "MB")


def _on_gpu():
    half = BF16 if torch.cuda.is_bf16_supported(including_emulation=False) else FP16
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
    with torch.compiler.set_stance("force_eager"):
        if isinstance(stock_losses, StockBaseline):
            mine, theirs = both_with_the_same_negatives(ours, stock_losses, batch)
        else:
            mine, theirs = _our_losses(ours, batch), stock_losses(batch)
    # A GPU runs convolutions in TF32.
    torch.testing.assert_close(mine, theirs, rtol=on_this_device(cpu=1e-4, gpu=5e-3), atol=0)


def _autocast(dtype):
    return torch.autocast(DEVICE.type, None if dtype == FP32 else dtype, enabled=dtype != FP32)


def _step(model, losses_of, dtype):
    with _autocast(dtype):
        total = sum(losses_of().values())
    total.backward()
    model.zero_grad()


def _time(work, steps, target, pairs, dtype, options):
    with torch.compiler.set_stance("force_eager"):  # on a CPU this is the warm-up too
        stock_operations, our_operations = map(operations, steps)
    if DEVICE.type == "cuda" or options.compile:
        in_turns(*steps, rounds=2)
    stock, ours = in_turns(*steps, options.rounds)
    median = statistics.median(ours)
    peak = options.peak_tflops * 1e12 if options.peak_tflops else best_rate(dtype)
    notes = (
        f"{stock_operations / our_operations:.2f}x less arithmetic, "
        f"at {our_operations / median / peak:.0%} of peak; {pairs / median:.1f} pairs/s"
    )
    if DEVICE.type == "cuda":
        stock_peak, our_peak = map(_peak_gigabytes, steps)
        notes += f"; {our_peak:.1f} GB beside the weights, and stock {stock_peak:.1f}"
    return Row(work, stock, ours, target, notes=notes)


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

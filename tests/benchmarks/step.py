"""Times forward and backward of the three losses beside the stock baseline.

python -m tests.benchmarks.step --captions path/to/coco-captions
"""

import argparse
import statistics
import time

import torch
from transformers import AutoProcessor

from hf_multiloss import ImageTextCollator
from hf_multiloss.data.loading import load_image_text
from hf_multiloss.data.splits import sample
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.stock import StockBaseline, both_with_the_same_negatives

WORK = [(6, 1), (3, 5)]  # images, captions each


def seconds(model, losses_of):
    model.zero_grad()
    start = time.perf_counter()
    sum(losses_of().values()).backward()
    return time.perf_counter() - start


def saved_megabytes(model, losses_of):
    """What the forward pass keeps for backward, without the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        losses_of()
    return sum(size for address, size in saved.items() if address not in weights) / 1e6


def compare(ours, stock, batch, repeats):
    mine, theirs = both_with_the_same_negatives(ours, stock, batch)
    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=0)
    del mine, theirs

    sides = {"stock": (stock, lambda: stock(batch)), "ours": (ours, lambda: ours(**batch).losses)}
    # The sides take turns, so that a busy spell slows all alike. The first round is warm-up.
    rounds = [{name: seconds(*side) for name, side in sides.items()} for _ in range(repeats + 1)][1:]
    for name in sides:
        ratios = [times["stock"] / times[name] for times in rounds]
        print(
            f"  {name:<6}{statistics.median(times[name] for times in rounds):7.2f} s"
            f"{statistics.median(ratios):7.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            f"{saved_megabytes(*sides[name]):8.0f} MB saved",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captions", required=True, help="a dataset with five captions per image")
    parser.add_argument("--processor", default="Salesforce/blip-image-captioning-large")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 12])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="chooses the images")
    options = parser.parse_args()

    records = next(iter(load_image_text(options.captions).values()))
    collate = ImageTextCollator(AutoProcessor.from_pretrained(options.processor))
    print(f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads, fp32")
    for layers in options.layers:
        ours = full_size_blip("base", layers)
        stock = StockBaseline(ours).train()
        for images, captions in WORK:
            chosen = sample(records, images, options.seed)
            print(f"{layers} layers, {images} images with {captions} caption(s) each")
            batch = collate([record | {"captions": record["captions"][:captions]} for record in chosen])
            compare(ours, stock, batch, options.repeats)


if __name__ == "__main__":
    main()

"""How well an audit with the large captioner finds wrong captions, and what it costs beside captioning.

python -m tests.benchmarks.audit flickr DATA_FOLDER --images 200 --wrong 0.15
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from hf_multiloss import Predictor, add_labels, audit, load_image_text
from hf_multiloss.data.splits import sample
from hf_multiloss.tasks import LARGE_CAPTIONER
from tests.benchmarks.noise import spoiled

SOURCES = {"flickr": "flickr8k/Flickr8k.token.txt", "ucm": "ucm-captions/dataset.json"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=SOURCES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--wrong", type=float, default=0.15)
    parser.add_argument("--noise", choices=["swaps", "boilerplate"], default="swaps")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--time", action="store_true", help="also caption the images, and compare CPU time")
    parser.add_argument("--output_dir")
    options = parser.parse_args(arguments)
    data = load_image_text(options.data / SOURCES[options.source])
    if options.source == "ucm":
        data = add_labels(data, options.data / "ucm-captions/labels.csv")
    drawn = sample(data["train"], options.images, options.seed)
    records, wrong = spoiled(drawn, options.wrong, options.noise, options.seed)

    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        findings = audit(records, options.output_dir or folder, image_size=224)
        auditing = time.process_time() - started
    wrong, scores, flagged = map(torch.tensor, (wrong, *list(zip(*findings.pairs, strict=True))[2:]))
    print(*findings.summary(), sep="\n")
    print(f"AUROC {(scores[~wrong, None] > scores[wrong]).float().mean():.4f}")
    for name, kind in (("wrong", wrong), ("right", ~wrong)):
        print(
            f"{flagged[kind].sum()} of {kind.sum()} {name} ones flagged: {flagged[kind].float().mean():.3f}"
        )
    if options.time:
        started = time.process_time()
        predictor = Predictor.from_pretrained(LARGE_CAPTIONER)
        predictor.model.set_image_size(224, predictor.processor)
        predictor.caption([one["image"] for one in records])
        captioning = time.process_time() - started
        print(f"audit {auditing:.0f} s, captioning {captioning:.0f} s: {auditing / captioning:.2f}x")


if __name__ == "__main__":
    main()

"""Captions a run's validation images with `Predictor` and with stock BLIP, and compares text and time.

python -m tests.benchmarks.predict path/to/run
"""

import argparse
import json
import time
from pathlib import Path

from PIL import Image
from transformers import BlipForConditionalGeneration

from hf_multiloss import Predictor
from hf_multiloss.inference.decoding import join_words

BATCH = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run without a prompt")
    run = parser.parse_args().run
    rows = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    predictor = Predictor.from_pretrained(run, "cpu")
    stock, report = BlipForConditionalGeneration.from_pretrained(run, output_loading_info=True)
    assert not report["missing_keys"]
    saved = predictor.model.generation_config
    settings = {"num_beams": saved.num_beams, "max_new_tokens": saved.max_new_tokens}

    def with_stock(paths):
        inputs = predictor.processor([Image.open(path) for path in paths], return_tensors="pt")
        ids = stock.generate(**inputs, **settings)
        return map(join_words, predictor.processor.batch_decode(ids, skip_special_tokens=True))

    sides = {"stock": with_stock, "ours": lambda paths: [one.text for one in predictor.caption(paths)]}
    seconds, same = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0)
    for first in range(0, len(rows), BATCH):
        batch = rows[first : first + BATCH]
        for name, caption in sides.items():
            start = time.perf_counter()
            texts = caption([row["image"] for row in batch])
            seconds[name] += time.perf_counter() - start
            same[name] += sum(text == row["prediction"] for text, row in zip(texts, batch, strict=True))
    for name in sides:
        print(
            f"{name:<6}{seconds[name] / len(rows):.2f} s per image, {same[name]} of {len(rows)} as in the run"
        )


if __name__ == "__main__":
    main()

"""`hf-multiloss predict` beside a short script on stock BLIP, each from a cold start."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from hf_multiloss.inference.joins import join_words
from recipes.caption import DEFAULT_MODEL
from tests.benchmarks.timing import DEVICE, Row, now

STOCK = f"""
import sys
from PIL import Image
from transformers import AutoProcessor, BlipForConditionalGeneration

processor = AutoProcessor.from_pretrained("{DEFAULT_MODEL}")
model = BlipForConditionalGeneration.from_pretrained("{DEFAULT_MODEL}").to("{DEVICE}")
for first in range(1, len(sys.argv), 8):
    inputs = processor([Image.open(path) for path in sys.argv[first : first + 8]], return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), num_beams=3, max_new_tokens=40)
    print(*processor.batch_decode(ids, skip_special_tokens=True), sep="\\n")
"""
OURS = "from hf_multiloss.cli import main; main()"


def rows(options):
    files = sorted(Path(options.ucm).rglob("*.jpg"))[options.seed :: 100]
    _run(STOCK, files=files[:1])  # so that neither side waits for the disk
    for count in (1, 16):
        run = partial(_run, files=files[:count])
        (stock_seconds, stock), (our_seconds, ours) = (
            run(STOCK),
            run(OURS, "predict", "--prompt=", DEFAULT_MODEL),
        )
        assert list(map(join_words, stock)) == [line.split("\t")[1] for line in ours]
        work = f"`hf-multiloss predict`, {count} image{'s' * (count > 1)}"
        yield Row(work, [stock_seconds], [our_seconds], notes="one run, with imports and loading")


def _run(*program, files):
    start = now()
    done = subprocess.run(
        [sys.executable, "-c", *program, *files], capture_output=True, text=True, check=True
    )
    return now() - start, done.stdout.splitlines()

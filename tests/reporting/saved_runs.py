"""Runs' folders written by hand, and their reports read back."""

import base64
import io
import json
import re
from html import unescape

from PIL import Image

from hf_multiloss.cli import main


def entry(step, **more):
    return {"step": step, "loss": 3 / step, "loss_lm": 2 / step, "loss_itc": 1 / step} | more


def save_run(folder, logs=None, results=None, rows=None, **state):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": logs or [{"step": 1}], **state}))
    if results or rows:
        (folder / "all_results.json").write_text(json.dumps(results or {"eval_cider": 1.0}))
    if rows:
        (folder / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def report(*runs):
    target = runs[0].parent / "made.html"
    main(["report", *map(str, runs), "--output", str(target)])
    return target.read_text(encoding="utf-8")


def words(page):
    """The text that a reader sees."""
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.S)).split())


def cards(page):
    """The text of each card of the gallery, and its image if it has one."""
    for card in re.findall(r'<figure class="panel case">(.*?)</figure>', page, flags=re.S):
        jpeg = re.search(r'jpeg;base64,([^"]*)', card)
        yield words(card), jpeg and Image.open(io.BytesIO(base64.b64decode(jpeg[1])))

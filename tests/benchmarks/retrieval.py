"""`trainer.predict` with ITM re-ranking, beside the paper's evaluation on the stock modules."""

import tempfile
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import BlipForImageTextRetrieval

from hf_multiloss.evaluation.evaluators.retrieval import RERANKED
from tests.benchmarks.arithmetic import with_operations
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.random_data import processor, random_records
from tests.benchmarks.stock import as_stock
from tests.benchmarks.timing import DEVICE, Row, in_turns
from tests.tiny import shaken, trainer_for

IMAGES, CAPTIONS, LAYERS = 24, 2, 4
TOP_K = (16, 8)  # the default, and fewer


@torch.no_grad()
def rows(options):
    layers = options.layers or LAYERS
    model, texts = shaken(full_size_blip("base", layers, ["itc", "itm"], "retrieval"), 0.01), processor()
    model.new_parts.clear()  # or its ITM head would count as too new to re-rank with
    records = random_records(IMAGES, CAPTIONS)
    for top_k in TOP_K:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"rerank_top_k": top_k, "use_cpu": DEVICE.type == "cpu", "bf16": False}
            trainer = trainer_for(folder, None, None, None, (model, texts), "retrieval", **settings)
            ours = partial(trainer.predict, records, metric_key_prefix="test")
            stock = partial(
                _recalls, as_stock(BlipForImageTextRetrieval, model).eval(), texts, records, top_k
            )
            (theirs, stock_operations), (mine, our_operations) = map(with_operations, (stock, ours))
            assert theirs == pytest.approx({name: mine.metrics[f"test_{RERANKED}{name}"] for name in theirs})
            times = in_turns(stock, ours, options.rounds)
        work = f"Retrieval evaluation, {layers} layers, {IMAGES} x {CAPTIONS}, top {top_k}"
        notes = (
            f"{stock_operations / our_operations:.2f}x less arithmetic, though ours also computes the losses"
        )
        yield Row(work, *times, 5.0, notes=notes)


def _recalls(stock, texts, records, top_k):
    pixels = texts([one["image"] for one in records], return_tensors="pt")["pixel_values"].to(DEVICE)
    patches = torch.cat([stock.vision_model(some).last_hidden_state for some in pixels.split(8)])
    captions = [caption for one in records for caption in one["captions"]]
    tokens = texts.tokenizer(captions, padding=True, return_tensors="pt").to(DEVICE)
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    states = stock.text_encoder(ids, mask).last_hidden_state
    cosines = F.normalize(stock.vision_proj(patches[:, 0])) @ F.normalize(stock.text_proj(states[:, 0])).T
    ids[:, 0] = stock.config.text_config.bos_token_id + 1

    def reranked(images, captions):
        joint = stock.text_encoder(ids[captions], mask[captions], encoder_hidden_states=patches[images])
        logits = stock.itm_head(joint.last_hidden_state[:, 0])
        order = (logits[:, 1] - logits[:, 0] + cosines[images, captions]).argsort(descending=True)
        return (images == captions // CAPTIONS)[order]

    hits = {
        "image_to_text": [
            reranked(torch.full_like(best, image), best)
            for image, best in enumerate(cosines.topk(top_k).indices)
        ],
        "text_to_image": [
            reranked(best, torch.full_like(best, caption))
            for caption, best in enumerate(cosines.T.topk(top_k).indices)
        ],
    }
    return {
        f"{way}_r{rank}": torch.stack(rows)[:, :rank].any(1).double().mean().item()
        for way, rows in hits.items()
        for rank in (1, 5)
    }

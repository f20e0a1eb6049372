"""Time to a given CIDEr on UCM: the caption recipe, beside stock `Trainer` with stock BLIP, well set up.

Both sides load the large captioner and the data, freeze the vision tower, train at 224 px in bf16 at one
rate, score the same images before training and at the same steps, and save the model once.
"""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoProcessor, BlipForConditionalGeneration, TrainerCallback, TrainingArguments

from hf_multiloss import load_image_text
from hf_multiloss.data.splits import sample
from hf_multiloss.evaluation.caption_scores import caption_scores
from hf_multiloss.reporting.files import METRICS, read_object
from hf_multiloss.training import frozen_vision
from recipes import caption
from tests.benchmarks.timing import Row, now

CIDER, SIDE, VALIDATION_IMAGES = 2.0, 224, 48
TRAINING = {
    "bf16": True,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 8,
    "weight_decay": 0.05,
    "per_device_train_batch_size": 8,
    "max_steps": 200,
    "eval_strategy": "steps",
    "eval_steps": 20,
    "save_strategy": "no",
    "disable_tqdm": True,
}


class StopAtCider(TrainerCallback):
    def __init__(self):
        self.ciders, self.evaluating = {}, 0.0

    def on_step_end(self, *_, **__):
        self._step_ended = now()

    def on_evaluate(self, args, state, control, metrics, **_):
        self.ciders[state.global_step] = metrics["eval_cider"]
        self.evaluating += now() - self._step_ended
        control.should_training_stop |= metrics["eval_cider"] >= CIDER

    def __str__(self):
        step, cider = max(self.ciders.items())
        return f"{cider:.2f} at step {step}, {self.evaluating:.0f} s of evaluations in training"


def rows(options):
    source, seed = str(Path(options.ucm, "dataset.json")), 42 + options.seed
    stock_seconds, stock_start, stock_stop = _timed(partial(_stock, source, seed))
    for name, weights in {"LM alone": "lm=1", "three losses": "lm=1,itc=0.5,itm=0.5"}.items():
        frozen_vision.forget_features()
        seconds, start, stop = _timed(partial(_ours, source, seed, weights))
        assert start == pytest.approx(stock_start, abs=0.1)  # bf16 changes a few captions
        notes = f"one run; stock {stock_stop}; ours {stop}"
        yield Row(f"Recipe to CIDEr {CIDER}, {name}", [stock_seconds], [seconds], 2.0, notes=notes)


def _timed(run):
    """The seconds, the starting model's CIDEr, and how training ended."""
    stop = StopAtCider()
    callbacks = [*transformers.trainer.DEFAULT_CALLBACKS, stop]
    with tempfile.TemporaryDirectory() as folder, patch("transformers.trainer.DEFAULT_CALLBACKS", callbacks):
        start = now()
        before = run(folder)
        seconds = now() - start
    assert max(stop.ciders.values()) >= CIDER, stop.ciders
    return seconds, before, stop


def _ours(source, seed, weights, folder):
    flags = TRAINING | {"dataset_name": source, "output_dir": folder, "loss_weights": weights, "seed": seed}
    flags |= {"num_beams": 3}
    flags |= {"image_size": SIDE, "freeze_vision": True, "max_eval_samples": VALIDATION_IMAGES}
    caption.main([f"--{name}={value}" for name, value in flags.items()])
    return read_object(Path(folder, METRICS))["before_cider"]


def _stock(source, seed, folder):
    data = load_image_text(source)
    pairs = [(one["image"], text) for one in data["train"] for text in one["captions"]]
    validation = sample(data["validation"], VALIDATION_IMAGES, seed)
    model, processor = _stock_captioner()

    def collate(batch):
        images, texts = [Image.open(path) for path, _ in batch], [text for _, text in batch]
        inputs = processor(images, texts, padding=True, return_tensors="pt")
        inputs["input_ids"][:, 0] = model.config.text_config.bos_token_id
        return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}

    def score():
        captions = []
        for batch in validation.iter(8):
            inputs = processor(list(map(Image.open, batch["image"])), return_tensors="pt").to(model.device)
            with torch.autocast(model.device.type, torch.bfloat16):
                ids = model.eval().generate(**inputs, num_beams=3, max_new_tokens=40)
            captions += processor.batch_decode(ids, skip_special_tokens=True)
        return caption_scores(captions, list(validation["captions"]))["cider"]

    class Trainer(transformers.Trainer):
        def evaluate(self, *_, **__):
            metrics = {"eval_cider": score()}
            self.log(dict(metrics))
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    settings = {"seed": seed, "remove_unused_columns": False, "use_cpu": not torch.cuda.is_available()}
    trainer = Trainer(model, TrainingArguments(folder, **TRAINING, **settings), collate, pairs, validation)
    before = score()
    trainer.train()
    trainer.save_model()
    return before


def _stock_captioner():
    processor = AutoProcessor.from_pretrained(caption.DEFAULT_MODEL, size={"height": SIDE, "width": SIDE})
    model = BlipForConditionalGeneration.from_pretrained(caption.DEFAULT_MODEL)
    model.text_decoder.label_smoothing = 0.1
    embeddings = model.vision_model.requires_grad_(False).embeddings
    shrunk = embeddings.position_embedding[:, : 1 + (SIDE // embeddings.patch_size) ** 2]
    embeddings.position_embedding.data = embeddings.interpolate_pos_encoding(shrunk, SIDE, SIDE)
    return model, processor

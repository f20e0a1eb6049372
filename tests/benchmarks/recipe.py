"""Time to a given CIDEr on UCM: the caption recipe, beside stock `Trainer` with stock BLIP, well set up.

Both sides load the large captioner and the data, freeze the vision tower, train at 224 px in bf16 at one
rate, score the same images before training and at the same steps, and save the model once.
"""

import gc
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
from hf_multiloss.common.run_files import METRICS, read_object
from hf_multiloss.data.splits import sample
from hf_multiloss.evaluation.metrics.caption import caption_scores
from recipes import caption
from tests.benchmarks.stock import captioning_inputs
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
THREE_LOSSES = {"loss_weights": "lm=1,itc=0.5,itm=0.5"}
LM_ALONE = {"loss_weights": "lm=1"}
FEW_IMAGES = 120  # 15 of our steps, so that a run comes back to its images


class Run(TrainerCallback):
    """Stops training at the goal, and notes where the time went."""

    def __init__(self, side):
        self.ciders, self.evaluating = {}, 0.0
        callbacks = [*transformers.trainer.DEFAULT_CALLBACKS, self]
        gc.collect()
        with (
            tempfile.TemporaryDirectory() as folder,
            patch("transformers.trainer.DEFAULT_CALLBACKS", callbacks),
        ):
            start = now()
            self.ciders[0] = side(folder)
            self.seconds = now() - start
        self.steps = max(self.ciders)
        assert self.ciders[self.steps] >= CIDER, self.ciders

    def on_train_begin(self, *_, **__):
        self._began = now()

    def on_step_end(self, *_, **__):
        self._step_ended = now()
        self.training = self._step_ended - self._began - self.evaluating

    def on_evaluate(self, args, state, control, metrics, **_):
        self.ciders[state.global_step] = metrics["eval_cider"]
        self.evaluating += now() - self._step_ended
        control.should_training_stop |= metrics["eval_cider"] >= CIDER

    def __str__(self):
        ciders = " ".join(f"{cider:.2f}" for _, cider in sorted(self.ciders.items()))
        return (
            f"{self.seconds:.0f} s: {self.steps} steps of {self.training / self.steps:.2f} s, "
            f"{self.evaluating:.0f} s of evaluations in training, CIDEr {ciders}"
        )


def rows(options):
    """Each round has a seed of its own."""
    source, first = str(Path(options.ucm, "dataset.json")), 42 + options.seed
    _stock_captioner()  # so that neither side waits for the disk
    whole = {"LM alone": LM_ALONE, "three losses": THREE_LOSSES}
    yield from _compare(source, None, whole, range(first, first + options.rounds), target=2.0)
    few = {f"LM alone, {FEW_IMAGES} images, no augmentation": LM_ALONE | {"augment": False}}
    yield from _compare(source, FEW_IMAGES, few, [first], target=None)


def _compare(source, images, settings, seeds, target):
    stock, ours = [], {name: [] for name in settings}
    for seed in seeds:
        stock.append(Run(partial(_stock, source, images, seed)))
        for name, flags in settings.items():
            ours[name].append(Run(partial(_ours, source, images, seed, flags)))
            # The starting model, whose captions bf16 changes a little.
            assert ours[name][-1].ciders[0] == pytest.approx(stock[-1].ciders[0], abs=0.1)
    for name, runs in ours.items():
        notes = "; ".join(f"stock {theirs}; ours {mine}" for theirs, mine in zip(stock, runs, strict=True))
        seconds = ([run.seconds for run in side] for side in (stock, runs))
        yield Row(f"Recipe to CIDEr {CIDER}, {name}", *seconds, target, notes=notes)


def _ours(source, images, seed, flags, folder):
    flags = TRAINING | flags | {"dataset_name": source, "output_dir": folder, "seed": seed, "prompt": ""}
    flags |= {"image_size": SIDE, "freeze_vision": True}
    flags |= {"max_train_samples": images, "max_eval_samples": VALIDATION_IMAGES}
    caption.main([f"--{name}={value}" for name, value in flags.items() if value is not None])
    return read_object(Path(folder, METRICS))["before_cider"]


def _stock(source, images, seed, folder):
    data = load_image_text(source)
    pairs = [(one["image"], text) for one in sample(data["train"], images, seed) for text in one["captions"]]
    validation = sample(data["validation"], VALIDATION_IMAGES, seed)
    model, processor = _stock_captioner()

    def collate(batch):
        opened, texts = [Image.open(path) for path, _ in batch], [text for _, text in batch]
        inputs = processor(opened, texts, padding=True, return_tensors="pt")
        return {**inputs, **captioning_inputs(model, inputs["input_ids"], inputs["attention_mask"])}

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

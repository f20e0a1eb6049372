"""Whole trainer steps from JPEG files: ours at its defaults, beside stock `Trainer` with stock BLIP.

Both train all of the large captioner, with random weights. The peer trains LM alone, with workers on a GPU.
"""

import gc
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import BlipForConditionalGeneration, Trainer, TrainingArguments

from hf_multiloss import MultiLossArguments, MultiLossTrainer
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.photos import photo
from tests.benchmarks.random_data import processor, random_records
from tests.benchmarks.stock import as_stock, captioning_inputs
from tests.benchmarks.timing import DEVICE, Row, StepTimer, on_this_device

PHOTOS, SIZE = 16, (640, 480)
WARM_UP, TIMED = on_this_device(cpu=(1, 1), gpu=(6, 8))  # steps; the second in each round
LM_ALONE = {"loss_weights": "lm=1"}
# Images, captions each, and our flags with their target.
WORK = on_this_device(
    cpu=[(2, 1, [({}, None)])],
    gpu=[
        (8, 1, [({}, None), (LM_ALONE, None)]),
        (8, 5, [({}, 2.0)]),
        (32, 1, [({}, None), (LM_ALONE, None)]),
    ],
)
ROUNDS = 3


def rows(options):
    with tempfile.TemporaryDirectory() as folder:
        files = save_photos(folder, options.seed)
        ours = full_size_blip("large", options.layers).to(DEVICE)
        stock = as_stock(BlipForConditionalGeneration, ours)
        for images, captions, sides in WORK:
            records = photo_records(files, images * (WARM_UP + ROUNDS * TIMED), captions)
            theirs = _step_seconds(stock_trainer(stock, records, folder, images * captions))
            for flags, target in sides:
                flags = flags | {"torch_compile": options.compile}
                mine = _step_seconds(our_trainer(ours, records, folder, images, **flags))
                losses = "LM alone" if "loss_weights" in flags else "three losses"
                yield Row(
                    f"Trainer step from JPEG files, {images} x {captions}, {losses}", theirs, mine, target
                )


def save_photos(folder, seed=0):
    files, rng = [Path(folder, f"{number}.jpg") for number in range(PHOTOS)], np.random.default_rng(seed)
    for file in files:
        photo(SIZE, rng).save(file, quality=90)
    return files


def photo_records(files, images, captions):
    return [
        one | {"image": str(files[number % len(files)]), "image_id": number}
        for number, one in enumerate(random_records(images, captions))
    ]


def our_trainer(model, records, folder, images, **flags):
    """Without the work that a run does only now and then."""
    args = MultiLossArguments(**_settings(folder, images), monitor_steps=0, write_report=False, **flags)
    return MultiLossTrainer(model, args, None, records, None, processor(), "caption")


def stock_trainer(model, records, folder, pairs):
    texts = processor()

    def collate(batch):
        opened = [Image.open(file) for file, _ in batch]
        inputs = texts(opened, [text for _, text in batch], padding=True, return_tensors="pt")
        return {**inputs, **captioning_inputs(model, inputs["input_ids"], inputs["attention_mask"])}

    is_gpu = DEVICE.type == "cuda"
    has_bf16 = is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    own = {"use_cpu": not is_gpu, "bf16": has_bf16, "fp16": is_gpu and not has_bf16}
    own |= {"dataloader_num_workers": 8, "dataloader_multiprocessing_context": "fork"} if is_gpu else {}
    args = TrainingArguments(**_settings(folder, pairs), remove_unused_columns=False, **own)
    return Trainer(
        model, args, collate, [(one["image"], text) for one in records for text in one["captions"]]
    )


def _settings(folder, batch):
    return {
        "output_dir": tempfile.mkdtemp(dir=folder),
        "per_device_train_batch_size": batch,
        "num_train_epochs": 1,
        "logging_steps": 10,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def _step_seconds(trainer):
    trainer.add_callback(timer := StepTimer(WARM_UP, TIMED))
    trainer.train()
    trainer.accelerator.free_memory()
    del trainer
    gc.collect()
    return timer.step_seconds()

"""Tiny models and records that the tests share."""

import random

import torch

from hf_multiloss import (
    ContrastiveLoss,
    LanguageModelingLoss,
    MatchingLoss,
    MultiLossArguments,
    MultiLossTrainer,
)
from hf_multiloss.data import scenes
from hf_multiloss.models.scratch import tiny_blip


def tiny(seed=0, width=32, dropout=0.0):
    torch.manual_seed(seed)
    return tiny_blip(scenes.WORDS, image_size=24, width=width, dropout=dropout)


def three_losses():
    return {"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0.7), "itm": MatchingLoss(0.4)}


def records(count, seed=0):
    """Scenes with one to three captions of unequal length. Some images and captions come twice."""
    rng = random.Random(seed)
    made = []
    for index in range(count):
        image, _ = scenes.draw_scene(rng)
        captions = [
            " ".join(rng.choices(scenes.WORDS, k=rng.randint(1, 9))) for _ in range(rng.randint(1, 3))
        ]
        if index % 4 == 3:
            image = made[-2]["image"]
        if index % 5 == 4:
            captions[0] = made[-1]["captions"][0]
        made.append({"image": image, "captions": captions})
    return made


def trainer_for(folder, train=None, validation=None, losses="caption", start=None, **options):
    """`start` is a model with its processor, and `options` are training arguments."""
    quiet = {"disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "max_new_tokens": 12}
    args = MultiLossArguments(str(folder), **(quiet | options))
    model, processor = start or tiny()
    return MultiLossTrainer(model, args, None, train, validation, processor, losses)


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}

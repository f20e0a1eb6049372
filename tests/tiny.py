"""Tiny models and records that the tests share."""

import json
import random

import torch

from hf_multiloss import (
    ContrastiveLoss,
    LanguageModelingLoss,
    MatchingLoss,
    MultiLossArguments,
    MultiLossTrainer,
)
from hf_multiloss.experiment.demo import scenes
from hf_multiloss.experiment.demo.models import tiny_blip, tiny_dual_encoder


def tiny(seed=0, width=32, dropout=0.0):
    torch.manual_seed(seed)
    return tiny_blip(scenes.WORDS, image_size=24, width=width, dropout=dropout)


def tiny_dual(seed=0):
    """Its batch-norm statistics are not the identity, as a trained backbone's are not."""
    torch.manual_seed(seed)
    model, processor = tiny_dual_encoder(scenes.WORDS, image_size=24, width=32)
    for name, buffer in model.vision_model.named_buffers():
        if "running" in name:
            buffer += 0.3 * torch.rand_like(buffer)
    return model, processor


def shaken(model, spread=0.05):
    with torch.no_grad():
        for weight in model.parameters():
            weight += spread * torch.randn_like(weight)
    return model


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


def labelled(count, seed=0):
    return [one | {"label": ["cat", "dog", "owl"][n % 3]} for n, one in enumerate(records(count, seed))]


def questions(count, seed=0):
    """The captions of `records` as questions, with one to three weighted answers of unequal length."""
    rng = random.Random(seed)

    def ask(text):
        answers = [" ".join(rng.choices(scenes.WORDS, k=length)) for length in range(1, rng.randint(2, 4))]
        return {"question": text, "answers": answers, "weights": [rng.random() for _ in answers]}

    return [
        {"image": one["image"], "questions": list(map(ask, one["captions"]))} for one in records(count, seed)
    ]


class Stream:
    """Has no length, and another order in each pass."""

    def __init__(self, records):
        self.records, self.epoch = records, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.records, len(self.records)))


def trainer_for(folder, train=None, validation=None, losses="caption", start=None, task=None, **options):
    """`start` is a model with its processor, and `options` are training arguments."""
    quiet = {"disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "write_report": False}
    if task in ("caption", "vqa") or (task is None and losses in ("caption", "vqa", None)):
        quiet["max_new_tokens"] = 12
    args = MultiLossArguments(str(folder), **(quiet | options))
    model, processor = start or tiny()
    return MultiLossTrainer(model, args, None, train, validation, processor, losses, task=task)


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def described(count, seed=0):
    """Scenes with captions and labels that are true of them, so that a head has something to find."""
    rng = random.Random(seed)
    return [
        {
            "image": image,
            "captions": [facts["colour"], "{colour} {place}".format(**facts)],
            "label": facts["colour"],
        }
        for image, facts in (scenes.draw_scene(rng) for _ in range(count))
    ]


def captioned(count, seed=0):
    """Scenes with the demo's captions. Each has a label that no scene with other captions has."""
    rng = random.Random(seed)
    return [
        {
            "image": image,
            "captions": [template.format(**facts) for template in scenes.TEMPLATES],
            "label": " ".join(facts.values()),
        }
        for image, facts in (scenes.draw_scene(rng) for _ in range(count))
    ]


def save_folder(folder, splits):
    """The records of each split, as image files with a metadata.jsonl."""
    for split, own in splits.items():
        (folder / split).mkdir(parents=True)
        with (folder / split / "metadata.jsonl").open("w", encoding="utf-8") as metadata:
            for number, record in enumerate(own):
                record["image"].save(folder / split / f"{number}.png")
                print(json.dumps(record | {"image": f"{number}.png"}), file=metadata)
    return folder

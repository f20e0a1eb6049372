"""Generated scenes for the demo: a coloured shape somewhere on a plain ground, with texts about it."""

import json
import math
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

DEMO_SCENES = {"train": 2000, "validation": 100, "test": 100}
# The demo's model is tiny and starts from nothing.
DEMO_TRAINING = {
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 32,
    "logging_steps": 100,
}
DEMO_FOLDER = "_scenes"

SIDE = 48
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 80, 230),
    "yellow": (240, 220, 50),
    "purple": (160, 60, 200),
    "white": (245, 245, 245),
}
# Corners on the unit circle, as (distance, degrees).
SHAPES = {
    "circle": [(0.9, angle) for angle in range(0, 360, 15)],
    "triangle": [(1.0, angle) for angle in (30, 150, 270)],
    "bar": [(1.0, angle) for angle in (15, 165, 195, 345)],
}
PLACES = {
    "top left": (0.25, 0.25),
    "top right": (0.75, 0.25),
    "centre": (0.5, 0.5),
    "bottom left": (0.25, 0.75),
    "bottom right": (0.75, 0.75),
}
TEMPLATES = ("a {colour} {shape} in the {place}", "in the {place} there is a {colour} {shape}")
WORDS = sorted(
    {word for text in (*TEMPLATES, *COLOURS, *SHAPES, *PLACES) for word in text.split() if word.isalpha()}
)
QUESTIONS = {"colour": "what colour is it?", "shape": "what shape is it?", "place": "where is it?"}
QUESTION_WORDS = sorted(
    {word for text in QUESTIONS.values() for word in text[:-1].split()} - set(WORDS) | {"?"}
)


def draw_scene(rng: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """The image, and its colour, shape and place."""
    colour, shape, place = (rng.choice(list(choices)) for choices in (COLOURS, SHAPES, PLACES))
    x, y = (SIDE * (share + rng.uniform(-0.04, 0.04)) for share in PLACES[place])
    radius = SIDE * rng.uniform(0.17, 0.21)
    corners = [
        (x + radius * far * math.cos(math.radians(angle)), y + radius * far * math.sin(math.radians(angle)))
        for far, angle in SHAPES[shape]
    ]
    grey = rng.randint(10, 50)
    image = Image.new("RGB", (SIDE, SIDE), (grey, grey, grey))
    ImageDraw.Draw(image).polygon(corners, fill=COLOURS[colour])
    return image, {"colour": colour, "shape": shape, "place": place}


def write_scenes(folder: Path, splits: dict[str, int], questions: bool = False) -> None:
    """An image folder with metadata, holding the given number of scenes per split. Always the same ones."""
    for split, count in splits.items():
        rng = random.Random(split)
        (folder / split).mkdir(parents=True, exist_ok=True)
        with (folder / split / "metadata.jsonl").open("w", encoding="utf-8") as metadata:
            for index in range(count):
                image, facts = draw_scene(rng)
                image.save(folder / split / f"{index:04}.png")
                for row in _questions(facts) if questions else [_captions_and_label(facts)]:
                    print(json.dumps({"file_name": f"{index:04}.png", **row}), file=metadata)


def _captions_and_label(facts: dict[str, str]) -> dict[str, Any]:
    captions = [template.format(**facts) for template in TEMPLATES]
    return {
        "captions": captions,
        "label": "{colour} {shape}".format(**facts),
        "concepts": list(facts.values()),
    }


def _questions(facts: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {"question": text, "answer": facts[kind], "answer_type": kind} for kind, text in QUESTIONS.items()
    ]

"""A training caption comes back as it was written."""

import json
import random

import pytest
import torch

from hf_multiloss import Predictor
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.inference.spelling import decode, learn_spelling
from hf_multiloss.models.vocabulary import extend_vocabulary
from tests.tiny import records, tiny, trainer_for

WRITTEN = [
    "A field near Merced, USA.",
    "The US flag is above us.",
    "McDonald's iPhone-case costs $3.50 (or 3 . 50) !",
    "L'homme qu'on voit s'appelle Éric ; il dit « bonjour ».",
    "رجل يمشي، وكلب يجري؟",
    "من می\u200cروم به خانه\u200cها",  # noqa: RUF001
    "สุนัขสีน้ำตาลกำลังวิ่งอยู่บนสนามหญ้า" * 5,
    "一只狗在 Central Park 里跑。",
    "İstanbul'da STRAẞE ve Straße",
    "개가 잔디밭에서 뛰고 있다.",
    "two  spaces, a [SEP] and ##hash ❤\ufe0f",
]


def round_trip(training, texts=None):
    model, processor = tiny()
    extend_vocabulary(model, processor.tokenizer, [*training, *(texts or ())], seed=0)
    table = json.loads(json.dumps(learn_spelling(processor.tokenizer, training)))
    rows = tokenize(processor.tokenizer, texts or training)
    return [decode(processor.tokenizer, torch.tensor([row]), table)[0] for row in rows], table


@pytest.mark.parametrize("others", [[], [f"a red circle {n}" for n in range(300)]], ids=["alone", "rare"])
def test_captions_of_many_scripts_survive(others):
    assert round_trip(WRITTEN + others)[0] == WRITTEN + others


@pytest.mark.parametrize("seed", range(5))
def test_random_captions_survive(seed):
    rng, pieces = (
        random.Random(seed),
        ["a", "Dog", "dog", "DOG", "é", "'", "-", ".", ",", "3", "\u200c", "狗"],
    )
    drawn = ("".join(rng.choice(pieces) + rng.choice(["", " "]) for _ in range(8)) for _ in range(60))
    captions = [f"{number} {text}".strip() for number, text in enumerate(drawn)]
    assert round_trip(captions)[0] == captions


def test_a_new_caption_follows_the_habits_of_the_training_captions():
    training = [
        "A field near Merced, USA.",
        "The road to Merced is long. It bends.",
        "Say l'eau, l'or. Others don't.",
    ]
    new = ["Roads near the USA, to Merced.", "USA is near l'arbre. Fields too."]
    assert round_trip(training, new)[0] == new


@pytest.mark.parametrize(
    ("training", "new"),
    [
        (["Église in a town.", "Éric at night.", "École by a river."], "A dog runs."),
        (["iPhone on a desk", "iPad on a bed", "eBay box"], "two cats"),
        (["a dog.", "a sign for example.com", "a sign for amazon.com"], "a dog. it runs."),
        (["a 5'10\" man.", "two dogs."], 'a sign says "stop" here.'),
    ],
)
def test_one_words_oddity_spreads_to_no_other(training, new):
    assert round_trip(training, [new])[0] == [new]


def test_the_table_holds_no_word_and_plain_captions_need_none():
    table = json.dumps(round_trip(WRITTEN)[1], ensure_ascii=False).lower()
    assert not any(word in table for word in ("merced", "donald", "phone", "stanbul", "خانه", "central"))
    assert round_trip(["a red circle.", "a dog's t-shirt"])[1] == {}


def test_a_saved_model_writes_as_its_captions_were_written(tmp_path):
    data = [one | {"captions": ["A Red circle, USA."]} for one in records(4)]
    trainer = trainer_for(tmp_path, data, loss_weights="lm=1", max_steps=40, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    assert Predictor.from_pretrained(tmp_path).caption(data[0]["image"])[0].text == "A Red circle, USA."

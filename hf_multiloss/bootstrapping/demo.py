"""The demo's data: scenes of which a fifth have captions, some of them wrong."""

import random
from typing import Any, NamedTuple

from hf_multiloss.data.records import Record

FOR_THE_START, CAPTIONED, WRONG_SHARE = 300, 400, 0.3
DEMO_FLAGS = {"num_train_epochs": 5}


class DemoData(NamedTuple):
    pretraining: list[Record]  # for a starting model, which a real run downloads
    captioned: list[Record]
    unlabeled: list[str]

    @classmethod
    def of(cls, scenes: Any) -> "DemoData":
        rng, records, end = random.Random(0), list(scenes), FOR_THE_START + CAPTIONED
        captioned = [
            one | {"captions": rng.choice(records)["captions"]} if rng.random() < WRONG_SHARE else one
            for one in records[FOR_THE_START:end]
        ]
        return cls(records[:FOR_THE_START], captioned, [one["image"] for one in records[end:]])

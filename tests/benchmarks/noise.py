"""Wrong captions, put into records on purpose."""

import random

BOILERPLATE = ["IMG_{:04}", "DSC{:05}.jpg", "Image for illustration only", "Click to enlarge", "stock photo"]


def spoiled(records, share, kind, seed):
    """The records with that share of their captions replaced, and whether each caption was, in order.

    A swap takes a caption of another image, and of another class if the records have labels.
    """
    rng, records = random.Random(seed), list(records)

    def wrong_for(record):
        if kind == "boilerplate":
            return rng.choice(BOILERPLATE).format(rng.randrange(10_000))
        while True:
            other = rng.choice(records)
            text = rng.choice(other["captions"])
            if text not in record["captions"] and (
                "label" not in record or other["label"] != record["label"]
            ):
                return text

    marks = [[rng.random() < share for _ in record["captions"]] for record in records]
    noisy = [
        one
        | {
            "captions": [
                wrong_for(one) if is_wrong else text
                for text, is_wrong in zip(one["captions"], own, strict=True)
            ]
        }
        for one, own in zip(records, marks, strict=True)
    ]
    return noisy, [is_wrong for own in marks for is_wrong in own]

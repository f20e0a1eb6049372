"""Records and a processor for the models of `full_size`. Nothing is downloaded."""

import random

from PIL import Image
from transformers import BertTokenizer, BlipImageProcessorPil, BlipProcessor

from hf_multiloss import ImageTextCollator

WORDS = [f"w{number}" for number in range(1000)]
BERT_TOKENS = 30522


def processor():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokens += [f"unused{number}" for number in range(len(tokens), BERT_TOKENS)]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    return BlipProcessor(BlipImageProcessorPil(size={"height": 384, "width": 384}), tokenizer)


def random_records(images, captions):
    """Captions have 10 to 20 tokens."""
    rng = random.Random(0)
    return [
        {
            "image": Image.frombytes("RGB", (24, 24), rng.randbytes(24 * 24 * 3)),
            "captions": [" ".join(rng.choices(WORDS, k=rng.randint(10, 20))) for _ in range(captions)],
        }
        for _ in range(images)
    ]


def random_batch(images, captions):
    return ImageTextCollator(processor())(random_records(images, captions))

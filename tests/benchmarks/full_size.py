"""BLIP at its published sizes with random weights, and data to match. Nothing is downloaded."""

import random

import torch
from PIL import Image
from transformers import BertTokenizer, BlipConfig, BlipImageProcessorPil, BlipProcessor

from hf_multiloss import ContrastiveLoss, ImageTextCollator, LanguageModelingLoss, MatchingLoss, MultiLossBlip

VISION = {
    "base": {"num_hidden_layers": 12, "num_attention_heads": 12},
    "large": {
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_size": 1024,
        "intermediate_size": 4096,
    },
}
WORDS = [f"w{number}" for number in range(1000)]


def full_size_blip(size="base", layers=None):
    torch.manual_seed(0)
    depth = {"num_hidden_layers": layers} if layers else {}
    vision, text = VISION[size] | depth | {"image_size": 384}, VISION["base"] | depth
    model = MultiLossBlip(BlipConfig(text_config=text, vision_config=vision))
    model.set_losses({"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0.5), "itm": MatchingLoss(0.5)})
    return model.train()


def processor():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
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

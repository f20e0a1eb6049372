"""BLIP at its published sizes with random weights, and batches to match. It needs no Pillow or network."""

import random

import torch
from transformers import BlipConfig

from hf_multiloss import ContrastiveLoss, LanguageModelingLoss, MatchingLoss, MultiLossBlip
from hf_multiloss.data.batches.ids import pad

VISION = {
    "base": {"num_hidden_layers": 12, "num_attention_heads": 12},
    "large": {
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_size": 1024,
        "intermediate_size": 4096,
    },
}
# How many of 1,485 COCO captions have 9, 10, ... 29 tokens with [CLS] and [SEP]. Four more are longer.
COCO_LENGTHS = dict(
    enumerate([2, 41, 189, 262, 265, 245, 164, 110, 75, 45, 27, 17, 8, 6, 6, 9, 1, 3, 1, 2, 3], start=9)
)
CLS, SEP = 101, 102


def full_size_blip(size="base", layers=None, losses=("lm", "itc", "itm"), task=None):
    torch.manual_seed(0)
    depth = {"num_hidden_layers": layers} if layers else {}
    vision, text = VISION[size] | depth | {"image_size": 384}, VISION["base"] | depth
    model = MultiLossBlip(BlipConfig(text_config=text, vision_config=vision))
    known = {"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0.5), "itm": MatchingLoss(0.5)}
    model.set_losses({name: known[name] for name in losses}, task)
    return model.train()


def caption_batch(images, captions, seed=0):
    """What the collator gives for noise, with random tokens as long as COCO's captions."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = rng.choices(list(COCO_LENGTHS), list(COCO_LENGTHS.values()), k=images * captions)
    ids, mask = pad([[CLS, *rng.choices(range(1000, 30000), k=length - 2), SEP] for length in lengths])
    return {
        "pixel_values": torch.randn(images, 3, 384, 384, generator=generator),
        "input_ids": ids,
        "attention_mask": mask.long(),
        "image_of_text": torch.arange(images).repeat_interleave(captions),
        "image_keys": torch.arange(images),
        "text_keys": torch.arange(len(ids)),
        "prompt_ids": ids[0, :0],
        "filler": torch.tensor(False),
    }

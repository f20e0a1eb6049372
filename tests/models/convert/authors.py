"""Tiny checkpoints with the BLIP authors' weight names, and their models in plain torch over those keys."""

import torch
import torch.nn.functional as F

TOKENS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "a",
    "picture",
    "of",
    "red",
    "dog",
    "what",
    "is",
    "it",
]
DEC, ENC = len(TOKENS), len(TOKENS) + 1
HEAD_WIDTH, TEXT_WIDTH, SIDE, TEMPERATURE = 64, 128, 32, 0.023
DECODER, HEAD = "text_decoder.bert", "text_decoder.cls.predictions"


def linear(name, outputs, inputs):
    return {
        f"{name}.weight": torch.randn(outputs, inputs) / inputs**0.5,
        f"{name}.bias": torch.randn(outputs) / 9,
    }


def norm(name, width):
    return {f"{name}.weight": 1 + torch.randn(width) / 9, f"{name}.bias": torch.randn(width) / 9}


def vit(name, width):
    # Faint inputs, so that a wrong layer-norm epsilon shows.
    weights = norm(f"{name}.norm", width) | {
        f"{name}.cls_token": torch.randn(1, 1, width) / 500,
        f"{name}.pos_embed": torch.randn(1, 5, width) / 500,
        f"{name}.patch_embed.proj.weight": torch.randn(width, 3, 16, 16) / 9000,
        f"{name}.patch_embed.proj.bias": torch.randn(width) / 500,
    }
    for block in (f"{name}.blocks.{index}" for index in range(3)):
        weights |= norm(f"{block}.norm1", width) | norm(f"{block}.norm2", width)
        weights |= linear(f"{block}.attn.qkv", 3 * width, width) | linear(f"{block}.attn.proj", width, width)
        weights |= linear(f"{block}.mlp.fc1", 48, width) | linear(f"{block}.mlp.fc2", width, 48)
    return weights


def bert(name, seen_width, width=TEXT_WIDTH):
    weights = norm(f"{name}.embeddings.LayerNorm", width) | {
        f"{name}.embeddings.position_ids": torch.arange(20)[None],
        f"{name}.embeddings.word_embeddings.weight": torch.randn(ENC + 1, width) / 30,
        f"{name}.embeddings.position_embeddings.weight": torch.randn(20, width) / 30,
    }
    for layer in (f"{name}.encoder.layer.{index}" for index in range(2)):
        for part, source in ((f"{layer}.attention", width), (f"{layer}.crossattention", seen_width)):
            weights |= linear(f"{part}.self.query", width, width) | linear(f"{part}.self.key", width, source)
            weights |= linear(f"{part}.self.value", width, source) | linear(
                f"{part}.output.dense", width, width
            )
            weights |= norm(f"{part}.output.LayerNorm", width)
        weights |= linear(f"{layer}.intermediate.dense", 40, width) | linear(
            f"{layer}.output.dense", width, 40
        )
        weights |= norm(f"{layer}.output.LayerNorm", width)
    return weights


def checkpoint(kind, width=TEXT_WIDTH):
    """`width` is the vision tower's. In a large model it exceeds the text tower's."""
    torch.manual_seed(0)
    weights = vit("visual_encoder", width)
    if kind != "captioning":
        weights |= bert("text_encoder", width)
    if kind in ("pre-training", "retrieval"):
        for copy in ("", "_m"):
            weights |= linear(f"vision_proj{copy}", 12, width) | linear(f"text_proj{copy}", 12, TEXT_WIDTH)
        weights |= vit("visual_encoder_m", width) | bert("text_encoder_m", width)
        weights |= linear("itm_head", 2, TEXT_WIDTH) | {"temp": torch.tensor(TEMPERATURE)}
        counters = ["queue_ptr"] if kind == "pre-training" else ["ptr_queue", "idx_queue"]
        weights |= {name: torch.zeros(1, dtype=torch.long) for name in counters}
        weights |= {"image_queue": torch.randn(12, 6), "text_queue": torch.randn(12, 6)}
    if kind != "retrieval":
        weights |= bert(DECODER, TEXT_WIDTH if kind == "VQA" else width)
        weights |= linear(f"{HEAD}.transform.dense", TEXT_WIDTH, TEXT_WIDTH)
        weights |= norm(f"{HEAD}.transform.LayerNorm", TEXT_WIDTH)
        weights[f"{HEAD}.decoder.weight"] = weights[f"{DECODER}.embeddings.word_embeddings.weight"]
        weights[f"{HEAD}.bias"] = weights[f"{HEAD}.decoder.bias"] = torch.randn(ENC + 1) / 9
    if kind == "pre-training":
        for name in [name for name in weights if name.startswith(DECODER) and ".attention." not in name]:
            weights[name.replace(DECODER, "text_encoder")] = weights[name]
    return weights


class Authors:
    """A pre-norm ViT and a post-norm BERT with cross-attention, for unpadded texts."""

    def __init__(self, weights):
        self.weights = weights

    def linear(self, name, states):
        return states @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, states, epsilon=1e-12):
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(states, scale.shape, scale, shift, epsilon)

    def attend(self, inputs, causal=False):
        queries, keys, values = (one.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for one in inputs)
        scores = queries @ keys.mT / HEAD_WIDTH**0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)

    def see(self, pixels):
        own = {name.removeprefix("visual_encoder."): value for name, value in self.weights.items()}
        patches = F.conv2d(pixels, own["patch_embed.proj.weight"], own["patch_embed.proj.bias"], stride=16)
        states = torch.cat([own["cls_token"].expand(len(pixels), 1, -1), patches.flatten(2).mT], 1)
        states = states + own["pos_embed"]
        for block in (f"visual_encoder.blocks.{index}" for index in range(3)):
            packed = self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1", states, 1e-6))
            states = states + self.linear(f"{block}.attn.proj", self.attend(packed.chunk(3, -1)))
            wide = self.linear(f"{block}.mlp.fc1", self.norm(f"{block}.norm2", states, 1e-6))
            states = states + self.linear(f"{block}.mlp.fc2", F.gelu(wide))
        return self.norm("visual_encoder.norm", states, 1e-6)

    def read(self, ids, seen=None, tower="text_encoder"):
        def add(part, states, update):
            return self.norm(f"{part}.output.LayerNorm", states + self.linear(f"{part}.output.dense", update))

        def look(part, states, source, causal=False):
            inputs = {"query": states, "key": source, "value": source}
            projected = [self.linear(f"{part}.self.{name}", one) for name, one in inputs.items()]
            return add(part, states, self.attend(projected, causal))

        words = self.weights[f"{tower}.embeddings.word_embeddings.weight"][ids]
        places = self.weights[f"{tower}.embeddings.position_embeddings.weight"][: ids.shape[1]]
        states = self.norm(f"{tower}.embeddings.LayerNorm", words + places)
        for layer in (f"{tower}.encoder.layer.{index}" for index in range(2)):
            states = look(f"{layer}.attention", states, states, causal=tower == DECODER)
            if seen is not None:
                states = look(f"{layer}.crossattention", states, seen)
            states = add(layer, states, F.gelu(self.linear(f"{layer}.intermediate.dense", states)))
        return states

    def logits(self, ids, seen):
        states = F.gelu(self.linear(f"{HEAD}.transform.dense", self.read(ids, seen, DECODER)))
        return self.linear(f"{HEAD}.decoder", self.norm(f"{HEAD}.transform.LayerNorm", states))

    def similarities(self, ids, images):
        image_embeds = F.normalize(self.linear("vision_proj", images[:, 0]))
        return image_embeds @ F.normalize(self.linear("text_proj", self.read(ids)[:, 0])).T

    def match_logits(self, ids, images):
        return self.linear("itm_head", self.read(ids, images)[:, 0])

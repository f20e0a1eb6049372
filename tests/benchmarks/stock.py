"""The stock baseline: `transformers`' BLIP modules wired to the three losses as in the paper.

One row per pair, padded to the longest text. Its losses share no code with the package, so the tests also use
it as an oracle.
"""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import BlipConfig, BlipForConditionalGeneration, BlipTextModel

from hf_multiloss.common.keys import stable_key
from hf_multiloss.objective.step import Step


class StockBaseline(nn.Module):
    """The encoder shares all but self-attention with the decoder, as in BLIP's pre-training."""

    def __init__(self, ours):
        super().__init__()
        config = BlipConfig(**ours.config.to_dict())
        captioner = BlipForConditionalGeneration(config)
        self.vision_model, self.text_decoder = captioner.vision_model, captioner.text_decoder
        self.text_encoder = BlipTextModel(config.text_config, add_pooling_layer=False)
        decoder = self.text_decoder.bert
        self.text_encoder.embeddings = decoder.embeddings
        for mine, theirs in zip(self.text_encoder.encoder.layer, decoder.encoder.layer, strict=True):
            for part in ("crossattention", "intermediate", "output"):
                setattr(mine, part, getattr(theirs, part))
        self.vision_proj = nn.Linear(config.vision_config.hidden_size, config.image_text_hidden_size)
        self.text_proj = nn.Linear(config.text_config.hidden_size, config.image_text_hidden_size)
        self.itm_head = nn.Linear(config.text_config.hidden_size, 2)
        self.decode_token = config.text_config.bos_token_id
        self.load_state_dict(
            {name: value for name, value in ours.state_dict().items() if "losses." not in name}
        )

    def forward(self, batch, draw=None):
        """`draw(weights)` picks a column per row; by default at random."""
        draw = draw or (lambda weights: torch.multinomial(weights, 1).squeeze(1))
        ids, mask, image_of_text = batch["input_ids"], batch["attention_mask"], batch["image_of_text"]
        patches = self.vision_model(batch["pixel_values"][image_of_text]).last_hidden_state

        text = self.text_encoder(ids, attention_mask=mask).last_hidden_state
        image_embeds = F.normalize(self.vision_proj(patches[:, 0]), dim=-1)
        text_embeds = F.normalize(self.text_proj(text[:, 0]), dim=-1)
        logits = image_embeds @ text_embeds.T / 0.07
        images = batch["image_keys"][image_of_text]
        same_image, same_text = images[:, None] == images, (ids[:, None] == ids).all(2)
        positives = (same_image.float() @ same_text.float() > 0).float()
        itc = sum(
            F.cross_entropy(scores, target / target.sum(1, keepdim=True)) / 2
            for scores, target in ((logits, positives), (logits.T, positives.T))
        )

        with torch.no_grad():
            negative_text = draw(logits.masked_fill(positives.bool(), -torch.inf).softmax(1))
            negative_image = draw(logits.T.masked_fill(positives.T.bool(), -torch.inf).softmax(1))
        pairs = torch.arange(len(ids), device=ids.device)
        image_rows, text_rows = (
            torch.cat([pairs, pairs, negative_image]),
            torch.cat([pairs, negative_text, pairs]),
        )
        encoder_ids = ids.clone()
        encoder_ids[:, 0] = self.decode_token + 1
        joint = self.text_encoder(
            encoder_ids[text_rows], attention_mask=mask[text_rows], encoder_hidden_states=patches[image_rows]
        ).last_hidden_state
        labels = (torch.arange(len(joint), device=ids.device) < len(pairs)).long()
        itm = F.cross_entropy(self.itm_head(joint[:, 0]), labels)

        decoder_ids = ids.clone()
        decoder_ids[:, 0] = self.decode_token
        predicted = self.text_decoder(
            decoder_ids, attention_mask=mask, encoder_hidden_states=patches, use_cache=False
        ).logits
        targets = ids.masked_fill(mask == 0, -100)[:, 1:]
        lm = F.cross_entropy(predicted[:, :-1].flatten(0, 1), targets.flatten(), label_smoothing=0.1)
        return {"lm": lm, "itc": itc, "itm": itm}


def as_stock(kind, ours):
    """The stock class with our model's weights, on its device."""
    config = BlipConfig(**ours.config.to_dict())
    config.text_config.label_smoothing = 0.1
    stock = kind(config)
    assert not stock.load_state_dict(ours.state_dict(), strict=False).missing_keys
    return stock.to(ours.device).train(ours.training)


def captioning_inputs(captioner, ids, mask):
    """`BlipForConditionalGeneration` used with care: from `[DEC]`, and not trained on the padding."""
    ids = ids.clone()
    ids[:, 0] = captioner.config.text_config.bos_token_id
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def captioning_loss(captioner, batch):
    texts = captioning_inputs(captioner, batch["input_ids"], batch["attention_mask"])
    return {"lm": captioner(batch["pixel_values"][batch["image_of_text"]], **texts).loss}


def with_the_same_negatives(batch, seed=0):
    """A `place` for our model, and a `draw` that gives the baseline the random numbers of that step."""
    generator = torch.Generator().manual_seed(stable_key(seed, "negatives"))

    def draw(weights):
        shares = 1 - torch.rand(len(weights), 1, generator=generator)
        return (weights.cumsum(1) < shares.to(weights)).sum(1)

    return Step([batch], seed).places[0], draw

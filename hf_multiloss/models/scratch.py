"""An untrained BLIP small enough to learn on a CPU, made without any download."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import BertTokenizer, BlipConfig, BlipImageProcessorPil, BlipProcessor

from hf_multiloss.models.blip import MultiLossBlip


def tiny_blip(
    words: Sequence[str], image_size: int, width: int = 64, layers: int = 2, dropout: float = 0.0
) -> tuple[MultiLossBlip, Any]:
    """A captioner whose vocabulary is `words`, and its processor."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    tower = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    vocabulary = {
        "vocab_size": len(tokens) + 2,  # [DEC] and [ENC] come after the tokenizer's ids, as in BLIP
        "bos_token_id": len(tokens),
        "sep_token_id": tokenizer.sep_token_id,
        "eos_token_id": tokenizer.sep_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = BlipConfig(
        vision_config=tower | {"image_size": image_size, "patch_size": 8, "attention_dropout": dropout},
        text_config=tower | vocabulary | dropouts | {"max_position_embeddings": 64},
        image_text_hidden_size=width // 2,
        initializer_range=0.5 * width**-0.5,  # BERT's 0.02 suits a width of 768
    )
    images = BlipImageProcessorPil(size={"height": image_size, "width": image_size})
    model = MultiLossBlip(config)
    # As strong as a patch's own embedding, or a short run never learns where things are.
    nn.init.normal_(model.vision_model.embeddings.position_embedding)
    return model, BlipProcessor(images, tokenizer)

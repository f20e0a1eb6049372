"""Untrained models small enough to learn on a CPU, made without any download."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import (
    BertConfig,
    BertModel,
    BertTokenizer,
    BlipConfig,
    BlipImageProcessorPil,
    BlipProcessor,
    ResNetConfig,
    ResNetModel,
    VisionTextDualEncoderProcessor,
)

from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder


def tiny_blip(
    words: Sequence[str], image_size: int, width: int = 64, layers: int = 2, dropout: float = 0.0
) -> tuple[MultiLossBlip, Any]:
    """A captioner whose vocabulary is `words`, and its processor."""
    tokenizer, tower = _tokenizer(words), _transformer(width, layers)
    vocabulary = {
        "vocab_size": len(tokenizer) + 2,  # [DEC] and [ENC] come after the tokenizer's ids, as in BLIP
        "bos_token_id": len(tokenizer),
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
    model = MultiLossBlip(config)
    # As strong as a patch's own embedding, or a short run never learns where things are.
    nn.init.normal_(model.vision_model.embeddings.position_embedding)
    return model, BlipProcessor(_image_processor(image_size), tokenizer)


def tiny_dual_encoder(words: Sequence[str], image_size: int, width: int = 64) -> tuple[DualEncoder, Any]:
    """A ResNet and a BERT whose vocabulary is `words`, and their processor."""
    tokenizer = _tokenizer(words)
    stages: Any = {"hidden_sizes": [width // 2, width, width], "depths": [1, 1, 1], "layer_type": "basic"}
    vision = ResNetModel(ResNetConfig(embedding_size=width // 2, **stages))
    no_dropout: Any = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    text = BertModel(BertConfig(vocab_size=len(tokenizer), **_transformer(width, layers=1), **no_dropout))
    processor = VisionTextDualEncoderProcessor(_image_processor(image_size), tokenizer)
    return DualEncoder.from_backbones(vision, text, projection_dim=width // 2), processor


def _tokenizer(words: Sequence[str]) -> Any:
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def _image_processor(side: int) -> Any:
    return BlipImageProcessorPil(size={"height": side, "width": side})


def _transformer(width: int, layers: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }

"""What a model makes of texts: one that is loaded, or a checkpoint whose weights are not."""

from functools import partial
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.lengths import TextLimits
from hf_multiloss.models.pretrained import check_tokenizer, opening
from hf_multiloss.models.vocabulary import can_be_extended


def limits_of(model: Any, processor: Any) -> TextLimits:
    return _limits(processor.tokenizer, model.max_text_tokens, model.contents.prompt)


def open_text_limits(name: str, prompt: str | None = None, extend_vocabulary: bool = True) -> TextLimits:
    """`name` is a checkpoint or a text backbone. Without a `prompt`, the checkpoint's counts."""
    with opening("tokenizer", name):
        config = PreTrainedConfig.get_config_dict(name)[0]
        tokenizer = AutoTokenizer.from_pretrained(name)
    check_tokenizer(name, tokenizer)
    positions = config.get("text_config", config).get("max_position_embeddings", tokenizer.model_max_length)
    prompt = config.get("multiloss", {}).get("prompt") if prompt is None else prompt
    return _limits(tokenizer, positions, prompt, extend_vocabulary and can_be_extended(tokenizer))


def _limits(tokenizer: Any, positions: int, prompt: str | None, extends: bool = False) -> TextLimits:
    to_ids = partial(tokenize, tokenizer)
    prompt_tokens = len(to_ids([prompt])[0]) - 2 if prompt else 0
    return TextLimits(to_ids, positions, prompt_tokens, tokenizer.unk_token_id, extends)

"""What a checkpoint makes of texts, from its tokenizer and config alone."""

from functools import partial
from types import SimpleNamespace

from transformers import AutoTokenizer, PreTrainedConfig

from hf_multiloss.data.checking import TextLimits
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.tokens import tokenize
from hf_multiloss.models.opening import opening
from hf_multiloss.models.vocabulary import can_be_extended


def open_text_limits(name: str, prompt: str | None = None, extend_vocabulary: bool = True) -> TextLimits:
    """`name` is a checkpoint or a text backbone. Without a `prompt`, the checkpoint's counts."""
    with opening("tokenizer", name):
        config = PreTrainedConfig.get_config_dict(name)[0]
        tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InputError(f'"{name}" lacks its tokenizer. Save the processor there too.')
    to_ids = partial(tokenize, SimpleNamespace(tokenizer=tokenizer))
    positions = config.get("text_config", config).get("max_position_embeddings", tokenizer.model_max_length)
    prompt = config.get("multiloss", {}).get("prompt") if prompt is None else prompt
    return TextLimits(
        to_ids,
        positions,
        len(to_ids([prompt])[0]) - 2 if prompt else 0,
        tokenizer.unk_token_id,
        extend_vocabulary and can_be_extended(tokenizer),
    )

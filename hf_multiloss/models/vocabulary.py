"""BLIP's embedding has rows for `[DEC]` and `[ENC]`, which its tokenizer does not know."""

from typing import Any

from tokenizers.processors import BertProcessing

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.tokens import ANSWER_START, QUESTION_START, TEXT_START


def fit_first_token(tokenizer: Any, text_config: Any, asks_questions: bool) -> None:
    """Makes a VQA model's tokenizer start texts with `[ENC]`, as the authors do, and any other's `[CLS]`.

    The stock classes use the first token as it comes, so this is what gives them our answers.
    """
    if asks_questions == (tokenizer.cls_token == QUESTION_START):
        return
    markers = [ANSWER_START, QUESTION_START]
    tokenizer.add_special_tokens({"extra_special_tokens": [TEXT_START, *markers]}, False)
    expected = [text_config.bos_token_id, text_config.bos_token_id + 1]
    if (found := tokenizer.convert_tokens_to_ids(markers)) != expected:
        raise InputError(
            f"The model has {' and '.join(markers)} at the ids {expected}, but the tokenizer would give them "
            f"{found}. Use the checkpoint's own processor, and add those two before any other token."
        )
    tokenizer.cls_token = QUESTION_START if asks_questions else TEXT_START
    tokenizer.backend_tokenizer.post_processor = BertProcessing(
        (tokenizer.sep_token, tokenizer.sep_token_id), (tokenizer.cls_token, tokenizer.cls_token_id)
    )

"""How long a text may be, and how many an image may have. All that needs to know asks here."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

BLIP_TOKENS = 512
MOST_TEXTS_PER_IMAGE = 1000  # an image's texts cannot be split over micro-batches

_WORD_OR_MARK = re.compile(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+|[^\w\s]")


def length_fault(tokens: int, most: int, text: str | None = None, is_exact: bool = True) -> str | None:
    if tokens <= most:
        return None
    subject = "a text" if text is None else f'the text "{text:.40}..."'
    count = f"{tokens:,}" if is_exact else f"at least {tokens:,}"
    return f"{subject} has {count} tokens, but the model takes at most {most}. Shorten it."


def count_fault(texts: int, kind: str) -> str | None:
    if texts <= MOST_TEXTS_PER_IMAGE:
        return None
    return (
        f"has {texts:,} {kind}, but a step takes at most {MOST_TEXTS_PER_IMAGE:,} of one image. Check the "
        "image column, or for a training image give --max_texts_per_image."
    )


@dataclass(frozen=True)
class TextLimits:
    """What a model makes of texts. `tokenize` gives each with a start and an end token."""

    tokenize: Callable[[Sequence[str]], Sequence[Sequence[object]]]
    most_tokens: int
    prompt_tokens: int = 0
    unknown_token: object = None
    extends_vocabulary: bool = False
    is_exact: bool = True

    def fault(self, tokens: int, text: str | None = None, is_target: bool = True) -> str | None:
        """A target is a caption or an answer. It shares its room with the prompt."""
        return length_fault(tokens, self.most_tokens - self.prompt_tokens * is_target, text, self.is_exact)


# BLIP's tokenizer gives each word and mark at least one token, so what this refuses is too long for sure.
WITHOUT_A_MODEL = TextLimits(
    lambda texts: [["", *_WORD_OR_MARK.findall(text), ""] for text in texts], BLIP_TOKENS, is_exact=False
)

"""Telling a card that we wrote from one that a person wrote or edited."""

from hf_multiloss.common.keys import stable_key

CARD, PLOT, NEW_CARD = "README.md", "losses.png", "README.new.md"
_OPENING = "<!-- Written by hf_multiloss: "


def signed(text: str) -> str:
    return f"{text}{_OPENING}{stable_key(text)} -->\n"


def was_ours(text: str) -> bool:
    return _OPENING in text


def is_as_written(text: str) -> bool:
    text = text.replace("\r\n", "\n")
    return text == signed(text.rpartition(_OPENING)[0])

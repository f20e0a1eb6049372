"""Where English, Chinese and Japanese usually have no space between two tokens."""

import re

from hf_multiloss.common.cjk import UNSPACED

# The tokenizer splits at every punctuation mark and forgets the spaces, so the usual spelling is a guess.
_JOINS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\w) ?(['\u2019]) ?(?=(?:s|t|d|m|re|ve|ll|clock)\b)", r"\1"),  # dog's, isn't
        (r"(?<=\w) ([-/_]) (?=\w)", r"\1"),  # t-shirt, and/or
        (r"(?<=\d) ?([.:]) (?=\d)", r"\1"),  # 3.5, 1:20
        (r"(?<=\d) ?, (?=\d{3}\b)", ","),  # 1,000
        (r"(?<!\S)([a-z]) ?\. (?=[a-z] ?\.)", r"\1."),  # u.s.
        (r'" (.{0,300}?) "', r'"\1"'),  # bounded, or each quote that is never closed would search to the end
        (r"(?<!\S)' (.{0,300}?) '(?!\w)", r"'\1'"),
        (r"(?<=s) '(?!\w)", "'"),  # dogs' bowls
        (r" ([.,!?;:%)\]\u201d])", r"\1"),
        (r"([(\[\u201c]) ", r"\1"),
        (r"([$#\u00a3\u20ac]) (?=\d)", r"\1"),
        (rf"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])", ""),
    ]
]


def join_words(text: str) -> str:
    """`a dog ' s t - shirt , size 3 . 5` becomes `a dog's t-shirt, size 3.5`."""
    for pattern, replacement in _JOINS:
        text = pattern.sub(replacement, text)
    return text

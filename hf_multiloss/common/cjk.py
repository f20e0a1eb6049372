"""Chinese and Japanese are written without spaces, so they are read and scored by character."""

import re
import unicodedata

# Punctuation, kana, ideographs and full-width forms. Korean has spaces, so it is not among them.
UNSPACED = "\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff"
_CHARACTER = re.compile(f"[{UNSPACED}]")


def space_characters(text: str) -> str:
    """Sets each such character apart. Their punctuation goes, and full-width letters become plain ones."""
    if not _CHARACTER.search(text):
        return text
    plain = "".join(
        " " if _CHARACTER.match(one) and unicodedata.category(one).startswith("P") else one for one in text
    )
    return _CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFKC", plain))

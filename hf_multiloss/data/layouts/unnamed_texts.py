"""Whether texts that no column names are captions. They might be labels, links, licences or boxes."""

import re
from collections.abc import Sequence

from hf_multiloss.data.cells import as_text, captions_in
from hf_multiloss.data.images import IMAGE_SUFFIXES

_CAPTIONS = re.compile("caption|description|(?<![a-z])caps(?![a-z])")
_OTHERS = re.compile(
    "(?<![a-z])(licen[sc]e|copyright|credit|attribution|author|photographer|source|url|d?link|keyword|tag|label"
    "|class(es|name)?|categor(y|ies)|split|prediction|result|ocr|location|note)s?(?![a-z])"
)
# Two words, or a few characters of a script that has no spaces.
_PROSE = re.compile(r"[^\W\d_]{2}\S* +\S*[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{4}")


def says_captions(name: str) -> bool:
    return bool(_CAPTIONS.search(name.lower())) and not _OTHERS.search(name.lower())


def says_guesses(name: str) -> bool:
    """A model's output has an annotation file's form."""
    return bool(re.search("(?<![a-z])(result|prediction|pred|output|submission)s?(?![a-z])", name.lower()))


def may_be_captions(name: str, cells: Sequence[object]) -> bool:
    """By the name of their file or folder, or else by a sample of them."""
    if says_captions(name) or _OTHERS.search(name.lower()):
        return says_captions(name)
    texts = [as_text(text)[:200] for cell in cells for text in captions_in(cell)]
    return (
        sum(bool(_PROSE.search(one)) and not one.lower().endswith(IMAGE_SUFFIXES) for one in texts)
        > len(texts) / 2
    )

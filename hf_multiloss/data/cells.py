"""Reads the value of a table's cell: a text, or a list that may be printed as text."""

import ast
import json
import re
import reprlib
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

MAX_TEXT_LENGTH = 20_000

# Numbers stay as written, so that a caption 3.50 keeps its zero and the id 7 equals the id "7".
_decoder = partial(
    json.JSONDecoder, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
JSON = _decoder()


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise json.JSONDecodeError(f'the key "{key:.60}" stands twice, so give it one list', "", 0)
    return found


# Where the keys are images, a repeated one would lose a row.
JSON_WITHOUT_REPEATS = _decoder(object_pairs_hook=_without_repeats)

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_NUMBER = r"-?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?(?=[\s,\]])"
_OBJECT = rf"""\{{(?:{_QUOTED}|[^{{}}'"])*+\}}"""
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:  # pandas writes an empty cell as NaN.
        return ""
    return reprlib.repr(value) if isinstance(value, list | dict | bytes) else str(value)


def fault_of(value: object, role: str) -> str | None:
    """Why the value cannot serve as a caption, a question or the like, if it cannot."""
    text = as_text(value)
    if not text:
        return f"empty {role}"
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        fault = f"that is not text ({text:.60})"
    elif len(text) > MAX_TEXT_LENGTH:
        fault = f"of {len(text):,} characters (the limit is {MAX_TEXT_LENGTH:,})"
    elif LONE_SURROGATE.search(text):
        fault = "cut in the middle of a character"
    else:
        return None
    return f"{'an' if role[0] in 'aeiou' else 'a'} {role} {fault}"


def as_category(value: object) -> str:
    """A label or an answer type. Empty if unusable, so that it cannot stop a run that has no use for it."""
    # A no-break space or a decomposed accent would make a second class that looks like the first.
    return "" if fault_of(value, "value") else " ".join(unicodedata.normalize("NFC", str(value)).split())


def one_spelling(labels: Iterable[str]) -> dict[str, str]:
    """The commonest spelling for each label that differs from it only in case. "A" and "a" stay two."""
    counts, usual = Counter(labels), dict[str, str]()
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(label.casefold(), label)
    changed = {one: usual[one.casefold()] for one in counts if len(one) > 1 and one != usual[one.casefold()]}
    if changed:
        rare, common = min(changed.items())
        warnings.warn(f'Labels that differ only in case are one class: "{rare}" is "{common}".', stacklevel=2)
    return changed


def captions_in(cell: object) -> Sequence[object]:
    """Only quoted items make a list of captions: "[1]" may be a caption."""
    return _items_in(cell, _QUOTED)


def answers_in(cell: object, are_several: bool = True) -> list[object]:
    """Each answer may be wrapped as `{"answer": ...}`, and so may the whole list.

    The text "[4, 9]" is one answer, unless the table says that its cells `are_several`.
    """
    item = f"{_QUOTED}|{_OBJECT}" + f"|{_NUMBER}" * are_several
    return [_unwrap(one) for one in _items_in(_unwrap(cell), item)]


def objects_in(cell: object) -> Sequence[object]:
    return _items_in(cell, _OBJECT)


def weights_in(cell: object) -> Sequence[object]:
    return _items_in(cell, f"{_QUOTED}|{_NUMBER}") if as_text(cell) else []


def _items_in(cell: object, item: str) -> Sequence[object]:
    """A cell holds one item, a list of them, or such a list as JSON, Python or NumPy prints it."""
    if isinstance(cell, str) and "[" in cell and re.fullmatch(rf"\s*\[\s*(?:(?:{item})[\s,]*)*+\]\s*", cell):
        try:
            # Item by item: NumPy prints no commas, and Python would join such strings into one.
            return [_parse(text) for text in re.findall(item, cell)]
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return [cell]
    return cell if isinstance(cell, list) else [cell]


def _parse(item: str) -> object:
    try:
        return JSON.decode(item)
    except ValueError:
        return ast.literal_eval(item)


def _unwrap(answer: object) -> object:
    return answer.get("answer", answer) if isinstance(answer, dict) else answer

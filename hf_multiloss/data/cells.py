"""Reads the value of a table's cell: a text, or a list that may be printed as text."""

import ast
import re
import unicodedata
from collections.abc import Sequence

from hf_multiloss.data.parsing import JSON

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_NUMBER = r"-?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?(?=[\s,\]])"
_OBJECT = rf"""\{{(?:{_QUOTED}|[^{{}}'"])*+\}}"""
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def as_text(value: object) -> str:
    return "" if value is None else str(value).strip()


def fault_of(value: object, role: str) -> str | None:
    """Why the value cannot serve as a caption, a question or the like, if it cannot."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return f"empty {role}"
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        fault = f"that is not text ({value!r:.60})"
    elif _LONE_SURROGATE.search(str(value)):
        fault = "cut in the middle of a character"
    else:
        return None
    return f"{'an' if role[0] in 'aeiou' else 'a'} {role} {fault}"


def as_category(value: object) -> str:
    """A label or an answer type. Empty if unusable, so that it cannot stop a run that has no use for it."""
    # A no-break space or a decomposed accent would make a second class that looks like the first.
    return "" if fault_of(value, "value") else " ".join(unicodedata.normalize("NFC", str(value)).split())


def captions_in(cell: object) -> Sequence[object]:
    """Only quoted items make a list of captions: "[1]" may be a caption."""
    return _items_in(cell, _QUOTED)


def answers_in(cell: object) -> list[object]:
    """Each answer may be wrapped as `{"answer": ...}`, and so may the whole list."""
    return [_unwrap(item) for item in _items_in(_unwrap(cell), f"{_QUOTED}|{_NUMBER}|{_OBJECT}")]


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

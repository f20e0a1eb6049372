"""Parses text and JSON however they were saved. Knows no layout."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.cells import JSON
from hf_multiloss.data.rows import FAULT

BYTES_SNIFFED = 4096
# Those of Chinese and Western Excel. A guess at any other may well be a damaged UTF-8 file.
CODE_PAGES = ("gb18030", "cp1252")
SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'


def decode(content: bytes, place: object) -> str:
    """The text, with every kind of line end as a line feed."""
    encoding = _encoding_of(content)
    if encoding is None:
        raise InputError(f"{place}: not text in any known encoding. {SAVE_AS_UTF8}")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{place}: cut off in the middle of a character. Export or copy it again."
        ) from error
    if not (encoding.lower().startswith("utf") or text.isascii()):
        _show_guess(content, text, encoding, place)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(content: bytes) -> str | None:
    # A guess looks only at the start, which may be all English. UTF-16 has zeros, and no lines as bytes.
    telling = content if b"\0" in content else b"".join(_foreign_lines(content)) or content
    era, size = chardet.EncodingEra.MODERN_WEB, len(telling) + 1
    return chardet.detect(telling, encoding_era=era, max_bytes=size, no_match_encoding=None)["encoding"]


def _foreign_lines(content: bytes) -> list[bytes]:
    return [line for line in content.splitlines(keepends=True) if not line.isascii()]


def _show_guess(content: bytes, text: str, encoding: str, place: object) -> None:
    """A code page is a guess, and only a reader of the language can tell a wrong one."""
    pages = [page for page in CODE_PAGES if content.decode(page, "replace") == text]
    # A short line of Chinese can be valid UTF-8 by chance, but hardly a Western one.
    as_utf8 = [line.decode("utf-8", "ignore").encode() == line for line in _foreign_lines(content)]
    if not pages or sum(as_utf8) > len(as_utf8) / 3 * ("gb18030" in pages):
        raise InputError(f"{place}: in a code page such as {encoding}, or in mixed encodings. {SAVE_AS_UTF8}")
    sample = next(re.finditer(r"[^\0-\x7f][^\r\n]{0,30}", text))[0]
    warnings.warn(
        f'{place}: read as {encoding}. If "{sample}" looks garbled, save it as UTF-8.', stacklevel=2
    )


def read_bytes(file: Path, most: int = -1) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(most)
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). Check the file.") from error


def read_text(file: Path) -> str:
    text = decode(read_bytes(file), file)
    if not text.strip():
        raise InputError(f"{file}: the file is empty. Export it again, or remove it.")
    return text


def first_lines(file: Path) -> list[str]:
    """Enough to tell a layout. What is wrong with the encoding matters only once the file is read."""
    start = read_bytes(file, BYTES_SNIFFED)
    text = start.decode(_encoding_of(start) or "utf-8", "ignore")
    return [line.strip("\ufeff \t") for line in re.split("[\r\n]", text) if line.strip()]


def text_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is not blank."""
    return (item for item in enumerate(read_text(file).split("\n"), start=1) if item[1].strip())


def read_json(file: Path, decoder: json.JSONDecoder = JSON) -> Any:
    return parse_json(read_text(file), file, decoder)


def parse_json(text: str, place: object, decoder: json.JSONDecoder = JSON) -> Any:
    try:
        return decoder.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        row = (
            f", row {error.lineno}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError) and error.doc
            else ""
        )
        raise InputError(f"{place}{row}: {_explain(error)}. Fix it, or export the file again.") from error


def json_entries(file: Path, document: object, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the object of each entry in the document's list `key`."""
    entries = document.get(key) if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InputError(f'{file}: no list called "{key}". Add it, or export the file again.')
    for index, entry in enumerate(entries):
        place = f"{file}, {key}[{index}]"
        if not isinstance(entry, dict):
            raise InputError(f"{place}: not a JSON object. Fix or remove this entry.")
        yield place, entry


def read_json_lines(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the cells of each row that is not blank."""
    for number, line in read_lines(file):
        try:
            yield f"{file}, row {number}", as_cells(JSON.decode(line))
        except (json.JSONDecodeError, RecursionError) as error:
            column = f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            yield f"{file}, row {number}{column}", {FAULT: _explain(error)}


def as_cells(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {FAULT: "not a JSON object"}


def _explain(error: json.JSONDecodeError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "JSON nested hundreds of levels deep"
    return f"not valid JSON ({error.msg})"


def read_candidates(file: str | os.PathLike[str]) -> list[str]:
    """One answer on each line, or a JSON list such as BLIP's `answer_list.json`."""
    file = Path(file)
    answers = read_json(file) if file.suffix.lower() == ".json" else read_text(file).split("\n")
    if not isinstance(answers, list) or not all(isinstance(answer, str) for answer in answers):
        raise InputError(f'{file}: not a list of answers. Write ["yes", "no"], or one answer on each line.')
    if found := [answer.strip() for answer in answers if answer.strip()]:
        return found
    raise InputError(f"{file}: no answers. Write one on each line.")

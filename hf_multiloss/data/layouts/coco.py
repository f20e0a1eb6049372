"""COCO's caption files, and Karpathy's splits of COCO and Flickr."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.cells import as_text
from hf_multiloss.data.formats.text import json_entries
from hf_multiloss.data.rows import Row


def karpathy_rows(file: Path, document: dict[str, Any]) -> Iterator[Row]:
    for place, image in json_entries(file, document, "images"):
        name = "/".join(filter(None, (as_text(image.get("filepath")), as_text(image.get("filename")))))
        sentences = image.get("sentences")
        captions = list(map(_sentence_text, sentences if isinstance(sentences, list) else [sentences]))
        yield Row(place, name, captions, as_text(image["split"]) if "split" in image else None)


def _sentence_text(sentence: object) -> object:
    if not isinstance(sentence, dict):
        return sentence
    tokens = sentence.get("tokens")
    return sentence.get("raw") or (" ".join(map(as_text, tokens)) if isinstance(tokens, list) else None)


def coco_rows(file: Path, document: dict[str, Any]) -> Iterator[Row]:
    images: dict[str, Row] = {}
    for place, image in json_entries(file, document, "images"):
        key, name = as_text(image.get("id")), as_text(image.get("file_name"))
        if images.setdefault(key, Row(place, name, [])).image != name:
            raise InputError(f'{place}: "{name}" and "{images[key].image}" have one id. Give each its own.')
    captioned, rejected = set(), 0
    for place, annotation in json_entries(file, document, "annotations"):
        key = as_text(annotation.get("image_id"))
        captioned.add(key)
        if annotation.get("is_rejected") is True or annotation.get("is_precanned") is True:  # VizWiz's marks
            rejected += 1
        elif key in images:
            yield Row(place, images[key].image, [annotation.get("caption")])
        else:
            yield Row(f'{place}, whose image_id "{key}" is not in "images"', "", [annotation.get("caption")])
    if rejected:
        warnings.warn(f"{file}: left out {rejected:,} caption(s) marked rejected or precanned.", stacklevel=2)
    yield from (row for key, row in images.items() if key not in captioned)

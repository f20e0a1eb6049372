"""A list of candidate answers."""

import os
from pathlib import Path

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.parsing import read_json, read_text


def read_candidates(file: str | os.PathLike[str]) -> list[str]:
    """One answer on each line, or a JSON list such as BLIP's `answer_list.json`."""
    file = Path(file)
    answers = read_json(file) if file.suffix.lower() == ".json" else read_text(file).split("\n")
    if not isinstance(answers, list) or not all(isinstance(answer, str) for answer in answers):
        raise InputError(f'{file}: not a list of answers. Write ["yes", "no"], or one answer on each line.')
    if found := [answer.strip() for answer in answers if answer.strip()]:
        return found
    raise InputError(f"{file}: no answers. Write one on each line.")

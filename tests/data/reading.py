import io
import json
import tarfile

import pytest
from PIL import Image

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.images import open_image
from hf_multiloss.data.load import load_image_text


def read(source, key="captions", **options):
    return by_image(load_image_text(source, **options), key)


def picture(shade, kind="PNG"):
    """A file's bytes, which `shade_of` tells from others."""
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), (shade,) * 3).save(buffer, kind)
    return buffer.getvalue()


def shade_of(record):
    return open_image(record["image"]).getpixel((0, 0))[0]


def by_shade(data, key="captions"):
    return {split: {shade_of(record): record[key] for record in records} for split, records in data.items()}


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member, data = tarfile.TarInfo(name), as_bytes(content)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def as_bytes(content):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    return text.encode() if isinstance(text, str) else text


def by_image(data, key):
    return {split: {record["image_id"]: record[key] for record in records} for split, records in data.items()}


def refusal(source, **options):
    with pytest.raises(InputError) as caught:
        load_image_text(source, **options)
    return str(caught.value)


def question(text, answers, weights=(1.0,), votes=1, answer_type=""):
    return {
        "question": text,
        "answers": answers,
        "weights": list(weights),
        "votes": votes,
        "answer_type": answer_type,
    }


def official_vqa(subtype, entries):
    """The two files for entries of (image number, question, answers, answer type)."""
    asked, answered = [], []
    for key, (image, text, answers, answer_type) in enumerate(entries):
        ids = {"question_id": key, "image_id": image}
        asked.append({**ids, "question": text})
        answered.insert(
            0, {**ids, "answers": [{"answer": each} for each in answers], "answer_type": answer_type}
        )
    return {
        f"v2_OpenEnded_mscoco_{subtype}_questions.json": {"data_subtype": subtype, "questions": asked},
        f"v2_mscoco_{subtype}_annotations.json": {"data_subtype": subtype, "annotations": answered},
    }


def coco_name(subtype, number):
    return f"{subtype}/COCO_{subtype}_{number:012d}.jpg"

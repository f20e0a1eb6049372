import pytest

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.loading import load_image_text


def read(source, key="captions"):
    return by_image(load_image_text(source), key)


def by_image(data, key):
    return {split: {record["image_id"]: record[key] for record in records} for split, records in data.items()}


def refusal(source):
    with pytest.raises(InputError) as caught:
        load_image_text(source)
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

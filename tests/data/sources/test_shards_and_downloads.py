import io
from types import SimpleNamespace

import pytest
from datasets import Dataset, IterableDataset, config

from hf_multiloss import load_image_text
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.sources.streams import stream_records, stream_splits
from tests.data.reading import by_shade, picture, refusal, tar


@pytest.mark.parametrize(
    "files",
    [
        {
            "1.jpg": picture(1),
            "1.mask.png": picture(9),
            "1.txt": "one",
            "2.input.png": picture(2),
            "2.en.txt": "two",
        },
        {"a.1.png": picture(1), "a.1.txt": "one", "a.2.png": picture(2), "a.2.txt": "two"},
    ],
)
def test_a_samples_key_ends_at_the_first_dot(make, files):
    assert by_shade(load_image_text(make({"a.tar": tar(files)}, ""))) == {"train": {1: ["one"], 2: ["two"]}}


def test_two_text_files_of_a_sample_are_named(make):
    files = {"1.png": picture(1), "1.de.txt": "eins", "1.en.txt": "one", "2.png": picture(2), "2.txt": "two"}
    assert "1.de.txt or 1.en.txt" in refusal(make({"a.tar": tar(files)}, ""))


def test_a_streams_unknown_split_trains_only_if_it_is_chosen():
    rows = [{"image": f"{name}.jpg", "text": name, "split": name} for name in ("train", "qual_test")]
    parts = {"all": Dataset.from_list(rows).to_iterable_dataset()}
    streams = stream_splits("here", parts, DataOptions(test_split="qual_test"))
    assert [[one["captions"] for one in streams[name]] for name in ("train", "qual_test")] == [
        [["train"]],
        [["qual_test"]],
    ]


@pytest.mark.parametrize(
    ("statuses", "waits", "problem"),
    [([429, 503], [60, 20], None), ([503] * 9, [20, 20], "HTTP 503"), ([403], [], "HTTP 403")],
)
def test_a_busy_hub_is_waited_for_and_then_named(monkeypatch, statuses, waits, problem):
    waited, answers = [], iter(statuses)

    def hub(_):
        if status := next(answers, None):
            (error := OSError()).response = SimpleNamespace(status_code=status)
            raise error
        return io.BytesIO(picture(1))

    monkeypatch.setattr("hf_multiloss.data.sources.streams.fsspec", SimpleNamespace(open=hub))
    monkeypatch.setattr("hf_multiloss.data.sources.streams.time", SimpleNamespace(sleep=waited.append))
    monkeypatch.setattr(config, "STREAMING_READ_MAX_RETRIES", 3)
    row = {"image": {"bytes": None, "path": "hf://datasets/a/b/1.png"}, "text": "one"}

    [record] = stream_records("here", IterableDataset.from_generator(lambda: (yield row)), DataOptions())

    assert waited == waits
    assert problem in record["problem"] if problem else record["captions"] == ["one"]

import math
import os
import re

import pytest
import torch
from datasets import Dataset, Features, Image, IterableDataset, List, Value

from hf_multiloss import InputError, TrainingStopped
from hf_multiloss.data.batches import samplers
from tests.tiny import Stream, labelled, questions, records, tiny_dual, trainer_for


def on_disk(folder, count):
    data = records(count)
    for index, record in enumerate(data):
        record["image"].save(path := str(folder / f"{index}.png"))
        record |= {"image": path, "image_id": index}
    return data


def test_a_stream_is_read_in_its_order_and_starts_again(tmp_path):
    stream, seen = Stream(on_disk(tmp_path, 5)), []
    trainer = trainer_for(
        tmp_path / "out", stream, max_steps=4, per_device_train_batch_size=3, head_fit_images=0
    )
    collate = trainer.data_collator
    trainer.data_collator = lambda batch: seen.extend(one["image_id"] for one in batch) or collate(batch)

    trainer.train()

    expected = []
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected += [record["image_id"] for record in stream]
    assert seen == expected[:12]


def test_a_shuffled_iterable_dataset_trains_evaluates_and_resumes(tmp_path):
    features = Features({"photo": Image(), "captions": List(Value("string"))})
    rows = [{"photo": record["image"], "captions": record["captions"]} for record in records(10)]
    stream = Dataset.from_list(rows, features).to_iterable_dataset(num_shards=2)
    options = {"max_steps": 6, "per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 3}
    options |= {"load_best_model_at_end": False}

    whole = trainer_for(tmp_path / "whole", stream.shuffle(seed=1), stream.take(3), **options)
    whole.train()
    resumed = trainer_for(tmp_path / "resumed", stream.shuffle(seed=1), stream.take(3), **options)
    resumed.train(str(tmp_path / "whole/checkpoint-3"))

    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert [entry["step"] for entry in whole.state.log_history if "eval_loss" in entry] == [3, 6]


@pytest.mark.parametrize(
    ("stream", "steps", "message"),
    [
        (Stream(records(2)), -1, "--max_steps"),
        (iter(records(2)), 1, "only once"),
        (Stream([]), 1, "no records"),
    ],
)
def test_a_stream_that_cannot_serve_is_refused(tmp_path, stream, steps, message):
    with pytest.raises(InputError, match=message):
        trainer_for(tmp_path, stream, max_steps=steps)


def test_a_bad_row_of_a_stream_is_named_or_counted(tmp_path):
    rows = [
        {"file_name": one["image"], "text": "red" * (n != 2)} for n, one in enumerate(on_disk(tmp_path, 4))
    ]
    stream, options = (
        Dataset.from_list(rows).to_iterable_dataset(),
        {"max_steps": 2, "per_device_train_batch_size": 4},
    )
    with pytest.raises(InputError, match=r"\[2\]: empty caption"):
        trainer_for(tmp_path / "out", stream, **options)
    trainer = trainer_for(tmp_path / "out", stream, skip_bad_records=True, **options)
    assert trainer.train().metrics["skipped_records"] == 2


def test_what_a_streams_start_lacked_is_told_or_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(samplers, "RECORDS_TO_PLAN_WITH", 3)
    data = labelled(5)
    data[3], data[4] = data[3] | {"label": "yak"}, data[4] | {"captions": ["狗"]}
    stream = IterableDataset.from_generator(lambda: iter(data))
    options = {"max_steps": 1, "per_device_train_batch_size": 5, "skip_bad_records": True}

    metrics = trainer_for(tmp_path, stream, None, "dual_encoder", tiny_dual(), **options).train().metrics

    said = capsys.readouterr()
    assert (metrics["skipped_records"], "'yak'" in said.out, "[UNK]" in said.err) == (1, True, True)


def test_skipping_bad_records_gives_the_run_without_them(tmp_path, capsys):
    good = on_disk(tmp_path, 6)
    bad = [
        good[0] | fault for fault in ({"image": "gone.png"}, {"captions": []}, {"captions": ["red " * 70]})
    ]
    clean = trainer_for(tmp_path / "clean", good, max_steps=2)
    clean.train()

    mixed = trainer_for(tmp_path / "mixed", [bad[0], *good, *bad[1:]], max_steps=2, skip_bad_records=True)
    mixed.train()

    torch.testing.assert_close(mixed.model.state_dict(), clean.model.state_dict(), rtol=0, atol=0)
    assert "Skipped 3 of 9 training records" in capsys.readouterr().out


def test_a_step_with_only_bad_records_is_counted_and_adds_no_gradient(tmp_path):
    data = on_disk(tmp_path, 2)
    os.truncate(data[0]["image"], 60)
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 2, "logging_steps": 1}
    trainer = trainer_for(tmp_path / "out", data, skip_bad_records=True, **options)

    metrics = trainer.train().metrics

    norms = sorted(entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry)
    assert metrics["skipped_records"] == 2
    assert norms[:2] == [0, 0]
    assert 0 < norms[2] <= norms[3] < math.inf


def test_a_stream_of_nothing_but_bad_records_stops(tmp_path):
    data = on_disk(tmp_path, 1)
    os.truncate(data[0]["image"], 60)
    options = {"per_device_train_batch_size": 1, "loss_weights": "itc=1", "skip_bad_records": True}
    with pytest.raises(TrainingStopped, match="100 steps in a row"):
        trainer_for(tmp_path / "out", Stream(data), max_steps=1000, **options).train()


@pytest.mark.parametrize("task", ["caption", "vqa", "retrieval"])
@pytest.mark.parametrize("broken", [[1], list(range(32))], ids=["one", "a whole step"])
def test_a_broken_evaluation_image_stops_or_is_left_out_of_every_score(tmp_path, task, broken):
    data = on_disk(tmp_path, len(broken) + 3)
    data = [
        one | {"questions": asked["questions"]} for one, asked in zip(data, questions(len(data)), strict=True)
    ]
    sound = [one for index, one in enumerate(data) if index not in broken]
    expected = trainer_for(tmp_path / "out", losses=task).predict(sound)
    for index in broken:
        os.truncate(data[index]["image"], 60)

    with pytest.raises(TrainingStopped, match=rf"{broken[0]}\.png"):
        trainer_for(tmp_path / "out", losses=task).predict(data)
    trainer = trainer_for(tmp_path / "out", losses=task, skip_bad_records=True)
    output = trainer.predict(data)

    # The losses' negatives are drawn by the step's number, which the skipped step changes.
    scores = [
        name
        for name in expected.metrics
        if not re.search("time|second" + "|loss|itm" * (len(broken) > 1), name)
    ]
    assert [output.metrics[name] for name in scores] == pytest.approx(
        [expected.metrics[name] for name in scores], abs=1e-5
    )
    assert output.metrics["test_skipped_images"] == len(broken)
    assert [text for text in output.predictions if text is not None] == expected.predictions
    assert [text is None for text in output.predictions] == [
        case["image_id"] in broken for case in trainer.cases(data)
    ]

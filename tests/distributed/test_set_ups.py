"""Set-ups against one process with one batch. One launch per number of processes runs them all.

By default a pairwise choice of the main ones runs, and with `-m full` the whole matrix.
"""

import random
from itertools import combinations, product
from itertools import pairwise as neighbours

import pytest
import torch
from safetensors.torch import load_file

from tests.distributed import scenarios
from tests.distributed.launching import launch, needs_deepspeed, report_of, weights

pytestmark = needs_deepspeed
FACTORS = {
    "processes": [1, 2, 3],
    "accumulate": [False, True],
    "zero": [0, 1, 2, 3, "offload"],
    "activation_checkpointing": [False, True],
    "use_peft": [False, True],
    "freeze_vision": [False, True],
    "users_loss": [False, True],
}
WHAT_IS_TRAINED = ("use_peft", "freeze_vision", "users_loss")


def pairwise(factors):
    """Rows in which any two values of any two factors meet at least once."""
    rows = [tuple(zip(factors, values, strict=True)) for values in product(*factors.values())]
    random.Random(0).shuffle(rows)
    unmet = {pair for row in rows for pair in combinations(row, 2)}
    while unmet:
        row = max(rows, key=lambda row: len(unmet.intersection(combinations(row, 2))))
        unmet -= set(combinations(row, 2))
        set_up = dict(row)
        accumulates = set_up.pop("accumulate")  # down to micro-batches of one
        yield set_up | {"rounds": scenarios.STEP // set_up["processes"] if accumulates else 1}


def name_of(set_up):
    return "-".join(name if value is True else f"{name}{value}" for name, value in set_up.items() if value)


QUICK = list(pairwise(FACTORS | {"processes": [1, 2], "zero": [0, 2, 3]}))
QUICK += [
    {"task": "retrieval", "processes": 2, "zero": 3, "rounds": 3},
    {"task": "vqa", "processes": 2, "zero": 0, "rounds": 3, "loss_balancing": "gradient"},
    {"task": "dual_encoder", "processes": 2, "zero": 2, "rounds": 1, "use_peft": True},
    {"true_texts": True, "processes": 2, "zero": 3, "rounds": 3},
    {"true_texts": True, "processes": 2, "zero": 2, "rounds": 1, "task": "dual_encoder"},
]
SET_UPS = list(pairwise(FACTORS))
# Parts that no loss reaches, a capped draw of texts, reused features, and loading in workers.
SET_UPS += [
    {"processes": 2, "zero": 2, "rounds": 1, "loss_weights": "itc=1", "max_texts_per_image": 2},
    {"processes": 2, "zero": 2, "rounds": 3, "freeze_vision": True, "augment": False},
    {"processes": 2, "zero": 0, "rounds": 3, "loss_weights": "lm=1,itm=1", "dataloader_num_workers": 1},
]
# Micro-batches whose texts differ much in length, beside wide heads: no process may choose its own route.
SET_UPS += [
    {"processes": processes, "zero": zero, "rounds": 6 // processes, "width": 96, "loss_weights": "lm=1"}
    for processes, zero in [(1, 2), (1, 3), (2, 2)]
]
SET_UPS += [
    {"task": "retrieval", "processes": 2, "zero": 3, "rounds": 3},
    {"task": "retrieval", "processes": 2, "zero": 3, "rounds": 1, "use_peft": True, "freeze_vision": True},
    {"task": "retrieval", "processes": 3, "zero": 0, "rounds": 1, "activation_checkpointing": True},
    {"task": "vqa", "processes": 2, "zero": 3, "rounds": 1, "activation_checkpointing": True},
    {"task": "vqa", "processes": 3, "zero": 0, "rounds": 2, "use_peft": True},
    {"task": "dual_encoder", "processes": 2, "zero": 3, "rounds": 3},
    {"task": "dual_encoder", "processes": 3, "zero": 0, "rounds": 1, "activation_checkpointing": True},
    {"task": "dual_encoder", "processes": 2, "zero": 2, "rounds": 1, "use_peft": True},
    {"stream": True, "processes": 2, "zero": 0, "rounds": 3, "dataloader_num_workers": 2},
    {"processes": 2, "zero": 3, "rounds": 3, "loss_balancing": "gradient", "normalize_loss": True},
    {"processes": 2, "zero": 0, "rounds": 1, "loss_schedule": "itm=40@50%", "normalize_loss": True},
    {"processes": 3, "zero": 2, "rounds": 2, "loss_balancing": "uncertainty"},
    {"true_texts": True, "processes": 3, "zero": 3, "rounds": 1, "task": "retrieval", "use_peft": True},
    {"true_texts": True, "processes": 2, "zero": "offload", "rounds": 1, "stream": True},
    {"true_texts": True, "processes": 3, "zero": 0, "rounds": 2, "freeze_vision": True},
]
MATRIX = [*QUICK, *(pytest.param(one, marks=pytest.mark.full) for one in SET_UPS if one not in QUICK)]
BROKEN = {
    "stops": {"processes": 2, "save_steps": 100},
    "skips": {"processes": 2, "rounds": 3, "zero": 3, "skip_bad_records": True},
}
OVERFLOWS = [0, 2, 3]
TERMINATED = {"processes": 2, "rounds": 3, "dropout": 0.1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """Gives the folder of the runs on that many processes."""
    given = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    selected, launched = [one["set_up"] for one in given if "set_up" in one], {}

    def on(processes):
        if processes not in launched:
            folder = tmp_path_factory.mktemp("runs")
            mine = [set_up for set_up in selected if set_up["processes"] == processes]
            jobs = [{"run": "train_and_resume", "folder": folder / name_of(one), **one} for one in mine]
            if processes == 2:
                jobs += [
                    {"run": "overflow", "folder": folder / f"overflow{zero}", "processes": 2, "zero": zero}
                    for zero in OVERFLOWS
                ]
                jobs += [{"run": run, "folder": folder / run, **TERMINATED} for run in ("train", "terminate")]
                jobs += [
                    {"run": "break_an_image", "folder": folder / name, **one} for name, one in BROKEN.items()
                ]
            launched[processes] = folder, launch(folder, jobs, processes)
        folder, status = launched[processes]
        assert status == 0
        return folder

    return on


def figures(entry):
    others = entry.keys() - cosines(entry)
    return {name: entry[name] for name in others if not name.endswith(("runtime", "second", "epoch"))}


def cosines(entry):
    """They are often near zero, so their error counts against 1."""
    return {name: value for name, value in entry.items() if name.startswith("cosine_")}


@pytest.mark.parametrize("set_up", MATRIX, ids=name_of)
def test_a_set_up_trains_evaluates_saves_and_resumes_like_one_batch(runs, tmp_path, set_up):
    folder = runs(set_up["processes"]) / name_of(set_up)
    same = {
        name: set_up[name]
        for name in (
            *WHAT_IS_TRAINED,
            "task",
            "stream",
            "loss_balancing",
            "loss_schedule",
            "normalize_loss",
            "loss_weights",
            "max_texts_per_image",
            "augment",
            "width",
            "true_texts",
        )
        if name in set_up
    }
    scenarios.build(tmp_path / "start", **same).save_model()
    scenarios.train(tmp_path / "plain", **same)
    expected, start = report_of(tmp_path / "plain"), weights(tmp_path / "start")

    for saved in ("checkpoint-5", "."):
        goal = weights(tmp_path / "plain" / saved)
        assert (weights(folder / saved) - goal).norm() < 1e-4 * (goal - start).norm()
        assert torch.equal(weights(f"{folder}-resumed/{saved}"), weights(folder / saved))
    assert torch.equal(weights(folder), weights(folder / f"checkpoint-{expected['best']}"))

    for rank in range(set_up["processes"]):
        found = report_of(folder, rank)
        assert found["world_size"] == set_up["processes"]
        assert ("offload" if found["offload"] else found["zero"]) == set_up["zero"]
        assert found["checkpointing"] == set_up.get("activation_checkpointing", False)
        assert (found["before"][0], found["after"][0]) == (expected["before"][0], expected["after"][0])
        logs = ([report["before"][1], report["after"][1], *report["logs"]] for report in (found, expected))
        for mine, theirs in zip(*logs, strict=True):
            assert figures(mine) == pytest.approx(figures(theirs), rel=1e-4)
            assert cosines(mine) == pytest.approx(cosines(theirs), abs=1e-4)


@pytest.mark.parametrize("task", ["caption", "dual_encoder"])
def test_the_set_ups_with_true_texts_do_replace_their_projections_in_mid_run(tmp_path, task):
    scenarios.train(tmp_path, true_texts=True, task=task, head_learning_rate=0)
    earlier, later = (load_file(tmp_path / f"checkpoint-{step}/model.safetensors") for step in (2, 4))
    assert not torch.allclose(earlier["text_proj.weight"], later["text_proj.weight"], rtol=0.01)


@pytest.mark.parametrize("zero", OVERFLOWS)
def test_an_fp16_overflow_in_one_process_skips_the_step_in_all(runs, tmp_path, zero):
    folder = runs(2) / f"overflow{zero}"
    steps = [weights(folder / f"checkpoint-{step}") for step in range(1, 6)]
    scenarios.train(tmp_path, monitor_steps=2)

    assert [torch.equal(*pair) for pair in neighbours(steps)] == [False, True, False, False]
    assert steps[-1].isfinite().all()
    for rank in (0, 1):
        found = report_of(folder, rank)
        assert (found["types"], found["scales"]) == (["torch.float16"], [256, 256, 128, 128, 128])
        in_fp32 = report_of(tmp_path)["logs"][0]["grad_norm"]
        assert found["logs"][0]["grad_norm"] == pytest.approx(in_fp32, rel=0.02)
        assert found["logs"][1]["grad_norm_lm"] == pytest.approx(
            report_of(tmp_path)["logs"][1]["grad_norm_lm"], rel=0.02
        )


def test_an_image_that_breaks_in_one_process_stops_all_with_one_error_and_a_checkpoint(runs):
    first, second = (report_of(runs(2) / "stops", rank) for rank in (0, 1))
    assert first["error"] == second["error"]
    assert first["error"].count(".png: ") == 1
    assert "--skip_bad_records" in first["error"]
    assert 0 < first["step"] < 5
    assert first["saved"] == [f"checkpoint-{first['step']}"]


def test_an_image_that_breaks_in_one_process_can_be_skipped_as_one_process_would(runs, tmp_path):
    scenarios.build(tmp_path / "start").save_model()
    scenarios.break_an_image(tmp_path / "plain", skip_bad_records=True)
    goal, start = weights(tmp_path / "plain/checkpoint-5"), weights(tmp_path / "start")

    assert (weights(runs(2) / "skips/checkpoint-5") - goal).norm() < 1e-4 * (goal - start).norm()
    counts = [
        report_of(*place)["logs"][-1]["skipped_records"]
        for place in [(tmp_path / "plain",), (runs(2) / "skips", 1)]
    ]
    assert counts[0] == counts[1] > 0


def test_sigterm_to_one_process_saves_in_all_and_resuming_gives_the_unbroken_run(runs):
    folder = runs(2)
    for rank in (0, 1):
        assert report_of(folder / "terminate", rank) == {
            "code": 143,
            "saved": ["checkpoint-2", "checkpoint-3"],
        }
    assert torch.equal(weights(folder / "terminate/checkpoint-5"), weights(folder / "train/checkpoint-5"))

"""Reports of folders that were written by hand."""

import math
import subprocess
import sys

import pytest
from matplotlib.figure import Figure
from PIL import Image

from hf_multiloss.reporting import plots
from hf_multiloss.reporting.report import write_report
from tests.reporting.saved_runs import cards, entry, report, save_run, words


def row(name, prediction, before="", reference="a cat on a mat", **more):
    return {"image_id": name, "references": [reference], "prediction": prediction, "before": before} | more


def test_a_dominant_loss_is_named_with_its_share_and_warning(tmp_path):
    measured = {"weight_lm": 1.0, "weight_itc": 50.0, "grad_norm_lm": 0.5, "cosine_lm_vs_itc": 0.1}
    logs = [entry(step, grad_norm_itc=norm, **measured) for step, norm in enumerate([90, 4, 4.5, 5], start=1)]

    text = words(report(save_run(tmp_path / "run", logs, {"before_cider": 0.25, "eval_cider": 0.75})))

    assert "itc dominates. It pulls 9.0 times as hard as the others. Measured at steps 2, 3, 4." in text
    assert "itc 50 4.5 9.0\N{MULTIPLICATION SIGN} 90%" in text
    assert "Step 2 : itc dominates" in text
    assert "cider 0.250 0.750" in text
    for title in ("Gradient norms", "Cosines", "Weights", "lm loss", "itc loss"):
        assert f"{title} by step" in text


@pytest.mark.parametrize(
    ("others", "times"),
    [
        ({"grad_norm_itm": 0.2, "warmup_itm": 0.1}, "10.0"),
        ({"grad_norm_itm": 0.2, "scheduled_itm": 0.1}, "10.0"),
        ({"grad_norm_itm": 1.0, "grad_norm_itc": 0.0, "scheduled_itc": 0.0}, "4.0"),
    ],
    ids=["warming up", "fading", "ended"],
)
def test_a_loss_that_is_held_back_makes_no_other_dominate(tmp_path, others, times):
    logs = [entry(step, grad_norm_lm=2.0, **others) for step in (1, 2, 3)]

    text = words(report(save_run(tmp_path / "run", logs)))

    assert "No warnings." in text
    assert f"No loss dominates. The strongest, lm, pulls {times} times as hard as the others, but" in text


def test_figures_that_are_absent_or_not_finite_still_give_a_report(tmp_path):
    broken = {"loss_lm": math.nan, "grad_norm_lm": math.inf, "cosine_lm_vs_itc": None, "itc_accuracy": "x"}
    logs = [entry(1), entry(2, **broken), {"epoch": 1}]

    text = words(report(save_run(tmp_path / "run", logs, {"before_cider": 0.5, "eval_cider": math.nan})))

    assert "The logs hold no gradient norms" in text
    assert "not drawn: 1 of the values" in text
    assert "WORSE than the starting model" in text


def test_an_unfinished_run_is_read_from_its_last_checkpoint(tmp_path):
    run = save_run(tmp_path / "run", [{"step": 5}], {"eval_cider": 0.111})  # it ended once, and was resumed
    for step in (9, 10):
        logs = [{"step": step, "eval_cider": step / 20}]
        save_run(run / f"checkpoint-{step}", logs, global_step=step, max_steps=40)

    text = words(report(run))

    assert "Unfinished, at step 10 of 40. Validation cider is 0.500" in text
    assert "0.111" not in text


def test_the_gallery_puts_the_worst_first_and_does_without_missing_images(tmp_path):
    Image.new("RGB", (2000, 1000), "red").save(tmp_path / "red.png")
    rows = [row(f"good{number}", "a cat on a mat", image="gone.png") for number in range(30)]
    rows += [row("near", "a cat on a rug"), row("far", "two dogs", image=str(tmp_path / "red.png"))]

    (far, image), (near, _), (good, no_image), *_ = cards(report(save_run(tmp_path / "run", rows=rows)))

    assert far.startswith("far") and far.endswith("after two dogs 0.00")
    assert near.endswith("after a cat on a rug 0.80")  # four of five words, both ways
    assert image.size == (320, 160)
    assert image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=5)
    assert good.startswith("image not found good") and no_image is None


@pytest.mark.parametrize(("metric", "verdict"), [("vqa_accuracy", "right"), ("accuracy", "wrong")])
def test_answers_are_normalised_and_classes_are_not(tmp_path, metric, verdict):
    run = save_run(tmp_path / "run", None, {f"eval_{metric}": 0.5}, [row("one", "Two.", "3", "2")])

    [(card, _)] = cards(report(run))

    assert card.endswith(f"before 3 wrong after Two. {verdict}")


def test_runs_on_the_same_cases_share_a_gallery(tmp_path):
    first = save_run(tmp_path / "a/out", None, {"eval_cider": 0.25}, [row("one", "dogs")])
    second = save_run(tmp_path / "b/out", None, {"eval_cider": 0.5}, [row("one", "a cat on a mat")])
    other = save_run(tmp_path / "c/out", None, {"eval_accuracy": 1.0}, [row("two", "owl", "cat", "owl")])

    page = report(first, second, other)

    shared, alone = (card for card, _ in cards(page))
    assert shared.endswith("a/out dogs 0.00 b/out a cat on a mat 1.00")
    assert alone.endswith("after owl right")
    assert "cider 0.250 0.500 \N{EN DASH}" in words(page)


def test_a_long_run_gives_a_small_file(tmp_path):
    logs = [{"step": step, "loss_lm": 2 + math.sin(step)} for step in range(1, 100_001)]
    rows = [row(number, "a cat " * 10_000 if number < 10 else "a cat") for number in range(100_000)]

    page = report(save_run(tmp_path / "run", logs, rows=rows))

    assert len(page) < 150_000
    assert "a random 2,000 of the 100,000 validation cases" in words(page)


def test_a_thinned_line_keeps_its_spike(monkeypatch):
    limits = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: limits.extend(figure.axes[0].get_ylim()))
    points = [(step, 9.0 if step == 777 else 1.0) for step in range(10_000)]

    plots.draw(plots.Chart("spike", [plots.Line("lm", "red", points)]), 10_000)

    assert limits[1] >= 9


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("trainer_state.json", None, "holds no trainer_state.json and no checkpoint"),
        ("trainer_state.json", '{"log_hi', "trainer_state.json is damaged"),
        ("trainer_state.json", '{"log_history": 3}', "not a list of entries"),
        ("all_results.json", "[]", "all_results.json is damaged"),
        ("predictions.jsonl", '\n{"prediction": "a cat"}', "predictions.jsonl, line 2 is damaged"),
    ],
)
def test_a_damaged_folder_gets_one_error(tmp_path, name, content, message):
    run = save_run(tmp_path / "run", results={"eval_cider": 1.0})
    (run / name).write_text(content) if content else (run / name).unlink()

    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        report(run)


def test_a_wrong_path_gets_one_error(tmp_path):
    with pytest.raises(SystemExit, match="is not a folder"):
        report(tmp_path / "nowhere")
    (tmp_path / "made.html").mkdir()
    with pytest.raises(SystemExit, match="is not a file"):
        report(save_run(tmp_path / "run"))


def test_a_failure_to_draw_is_a_warning_and_leaves_the_earlier_report(tmp_path, monkeypatch, capsys):
    assert write_report([tmp_path], tmp_path / "report.html", [entry(2)])
    earlier = (tmp_path / "report.html").read_bytes()
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: 1 / 0)

    assert not write_report([tmp_path], tmp_path / "report.html", [entry(1)])

    assert "ZeroDivisionError" in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_the_command_needs_no_torch_and_only_drawing_needs_matplotlib(tmp_path):
    run = save_run(tmp_path / "run", [entry(1)], rows=[row("one", "a cat")])
    script = """
import sys
from hf_multiloss import cli
from hf_multiloss.reporting import gallery, report, scores
assert not {"matplotlib", "jinja2"} & set(sys.modules)
cli.main()
assert not {"torch", "transformers", "datasets", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, "report", run], check=True)

    assert (run / "report.html").exists()

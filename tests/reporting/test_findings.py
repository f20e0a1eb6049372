import random

import pytest

from hf_multiloss.common.dominance import damping
from hf_multiloss.reporting.findings import diagnose


def history(**columns):
    rows = zip(*columns.values(), strict=True)
    return [{"step": 10 * (n + 1), **dict(zip(columns, row, strict=True))} for n, row in enumerate(rows)]


def said(logs):
    return [(finding.step, finding.text) for finding in diagnose(logs)]


def test_a_loss_must_stay_dominant_and_is_named_once_with_weights_that_balance():
    others = {"grad_norm_lm": [1] * 6, "grad_norm_itc": [3] * 6, "weight_lm": [1] * 6, "weight_itm": [20] * 6}
    logs = history(grad_norm_itm=[90, 5, 7, 82, 82, float("nan")], **others)
    assert said(logs[:3]) == []
    assert said(logs) == [(40, "itm dominates: 41x the others; try --loss_weights lm=1,itm=0.73")]


@pytest.mark.parametrize(("itm", "blamed"), [(0.1, []), (1, []), (4, ["itm dominates"])])
def test_a_warm_up_makes_no_loss_dominate_but_hides_none_that_does(itm, blamed):
    logs = history(grad_norm_lm=[1, 1], grad_norm_itm=[itm, itm], warmup_itm=[0.1, 0.1])
    assert [finding.subject for finding in diagnose(logs)] == blamed


@pytest.mark.parametrize(
    ("own", "other"), [("lm", "itc"), ("itc", "itm"), ("sigmoid", "itm"), ("contrastive", "concepts")]
)
def test_only_the_tasks_own_loss_may_dominate(own, other):
    strong, weak = [50, 50], [1, 1]
    assert diagnose(history(**{f"grad_norm_{own}": strong, f"grad_norm_{other}": weak})) == []
    [finding] = diagnose(history(**{f"grad_norm_{own}": weak, f"grad_norm_{other}": strong}))
    assert finding.text.startswith(f"{other} dominates: 50x")


def test_a_pair_must_keep_pulling_apart():
    logs = history(grad_norm_a=[1] * 6, cosine_my_loss_vs_lm=[-0.9, -0.9, 0.1, -0.3, -0.4, -0.5])
    [(step, text)] = said(logs)
    assert (step, text[:57]) == (60, "my_loss and lm pull in opposite directions: cosine -0.40;")


def test_a_loss_that_fades_by_its_schedule_makes_no_other_dominate():
    assert diagnose(history(grad_norm_mine=[1, 1], grad_norm_lm=[0.1, 0], scheduled_lm=[0.1, 0])) == []


def test_one_weak_loss_does_not_drag_the_others_down():
    assert set(damping({"lm": 1, "itm": 1, "itc": 0.01}).values()) == {1}


def test_damping_leaves_no_loss_dominant_and_the_order_as_it_is():
    rng = random.Random(0)
    for _ in range(100):
        norms = {name: 10 ** rng.uniform(-3, 3) for name in "abcd"[: rng.randint(2, 4)]}
        factors = damping(norms)
        damped = [norms[name] * factors.get(name, 1) for name in norms]
        assert max(damped) * (len(damped) - 1) / (sum(damped) - max(damped)) <= 3
        assert damped[list(norms).index(max(norms, key=norms.get))] == pytest.approx(max(damped))

import math

import pytest

from hf_multiloss import InputError
from hf_multiloss.ablation.table import table


def runs(*scores, **more):
    return [{"eval_cider": 9.0, "test_cider": one, "train_runtime": 10 * one, **more} for one in scores]


def rows_of(text):
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("|")]


def test_differences_are_paired_by_seed_and_bold_only_beyond_the_noise():
    results = {
        "all": runs(1.0, 2.0, 3.0, before_cider=0.5),
        "steady": runs(0.9, 1.8, 2.85),  # 0.15 ± 4.303 * 0.05 / sqrt(3) lower
        "noisy": runs(2.0, 2.0, 5.0),  # 1 ± 4.303 / sqrt(3) higher
        "a | `b`": [{}] * 3,
        "diverged": [*runs(1.0, 2.0), {"eval_cider": 9.0, "test_cider": math.nan}],
    }

    header, _, *rows = rows_of(table(results, ["cider", "absent"], [1, 2, 3]))

    assert header == ["Losses", "cider, validation", "cider, test", "Difference", "Training"]
    assert rows == [
        ["Before training", "0.500 ± 0.000", "", "", ""],
        ["`all`", "9.000 ± 0.000", "2.000 ± 1.000", "", "10 s"],
        ["`steady`", "9.000 ± 0.000", "1.850 ± 0.976", "**-0.150 ± 0.124**", "9 s"],
        ["`noisy`", "9.000 ± 0.000", "3.000 ± 1.732", "+1.000 ± 2.483", "20 s"],
        [r"`a \| 'b'`", "n/a", "n/a", "n/a", "n/a"],
        ["`diverged`", "9.000 ± 0.000", "nan ± nan", "+nan ± nan", "10 s"],
    ]


def test_one_seed_claims_no_spread_and_without_a_test_split_validation_counts():
    text = table({"all": [{"eval_cider": 1.0}], "other": [{"eval_cider": 1.5}]}, ["cider"], [7])
    assert rows_of(text)[-1] == ["`other`", "1.500", "+0.500", "n/a"]
    assert "noise is unknown" in text and "validation split" in text


def test_an_unknown_metric_lists_the_known_ones():
    with pytest.raises(InputError, match="Choose --metrics from cider"):
        table({"all": runs(1.0)}, ["cidre"], [1])

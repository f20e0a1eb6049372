"""The page of `hf-multiloss evaluate --report`."""

import heapq
from pathlib import Path

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.run_files import is_our_report
from hf_multiloss.common.staging import write_whole
from hf_multiloss.data.records import Records
from hf_multiloss.experiment.scoring.scores import Scores
from hf_multiloss.reporting.cases import SCORINGS
from hf_multiloss.reporting.gallery import shrunk
from hf_multiloss.reporting.scores import main_metric
from hf_multiloss.reporting.templating import templates

WORST = 12


def claim(target: Path) -> Path:
    """Before the scoring, which takes long."""
    if target.exists() and not is_our_report(target):
        raise InputError(f'"{target}" is not a report of ours. Move it, or name another file.')
    if not next(one for one in target.absolute().parents if one.exists()).is_dir():
        raise InputError(f'Cannot make "{target}", since a part of its path is a file.')
    return target


def write(scores: Scores, records: Records, target: Path) -> None:
    """The cases are those that the last model does worst on."""
    last = scores.models[-1]
    scoring = SCORINGS.get(main_metric({f"eval_{name}": 0 for name in last.metrics}), SCORINGS["cider"])
    worst = heapq.nsmallest(
        WORST, enumerate(last.cases), lambda one: scoring.score(one[1]["prediction"], one[1]["references"])
    )
    text = (
        templates()
        .get_template("scores.html")
        .render(
            title=f"Scores of {' and '.join(Path(one.name).name for one in scores.models)}",
            scores=scores,
            rows=list(scores.table()),
            worst=[(row, case, shrunk(records[case["record"]]["image"])) for row, case in worst],
        )
    )
    try:
        write_whole(target, text)
    except OSError as error:
        raise InputError(f'Cannot make "{target}" ({error}). Check the path and the disk.') from error

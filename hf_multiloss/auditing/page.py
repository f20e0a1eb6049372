"""Fills the audit's page."""

import heapq

from hf_multiloss.auditing.evidence import IMAGES_AT_ONCE, Reader
from hf_multiloss.auditing.findings import Findings, Pair
from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.processes import progress_bar, share_out
from hf_multiloss.reporting.gallery import shrunk
from hf_multiloss.reporting.templating import templates

MOST_SUSPECTS, BORDERLINE = 300, 6
MOST_GROUPS, IMAGES_OF_A_GROUP = 30, 6
SMALL_SIDE = 160


def render(findings: Findings, reader: Reader, title: str) -> str:
    """Every process must call it."""
    suspects = findings.suspects
    borderline = heapq.nsmallest(BORDERLINE, (one for one in findings.pairs if not one.suspect), _score)
    shown = list(dict.fromkeys(pair.record for pair in suspects[:MOST_SUSPECTS] + borderline))
    with progress_bar("Captioning the worst", len(shown)) as bar:
        written = share_out(reader.captions, list(batches_of(shown, IMAGES_AT_ONCE)), bar)
    return (
        templates()
        .get_template("audit.html")
        .render(
            title=title,
            findings=findings,
            suspects=suspects,
            borderline=borderline,
            own_captions=dict(zip(shown, (text for batch in written for text in batch), strict=True)),
            shrunk=shrunk,
            most_suspects=MOST_SUSPECTS,
            most_groups=MOST_GROUPS,
            images_of_a_group=IMAGES_OF_A_GROUP,
            small_side=SMALL_SIDE,
        )
    )


def _score(pair: Pair) -> float:
    return pair.score

"""Runs the data check for a recipe. Its processes share the work, and reach one verdict."""

from collections.abc import Sequence

from datasets import Dataset

from hf_multiloss.data.checking import TextLimits, check, probe_images
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.loading import Reading
from hf_multiloss.data.records import TextKind, captions_of, questions_of
from hf_multiloss.data.rows import FIX_OR_SKIP, MAX_LISTED, counted, describe, listing
from hf_multiloss.objective.processes import from_all_processes
from hf_multiloss.training.arguments import MultiLossArguments

SEE_ALL = "`hf-multiloss check` lists them all."


def vet(
    reading: Reading, notices: Sequence[str], kind: TextKind, limits: TextLimits, args: MultiLossArguments
) -> dict[str, Dataset]:
    """Says what it finds. Gives the usable records, if there are no others or these may be skipped."""
    source, data = reading.source, reading.data
    if len(set(from_all_processes((len(reading.problems), *map(len, data.values()))))) > 1:
        raise InputError(f"{source} is not the same for all processes. Copy all of it to every machine.")
    for records in data.values():
        if len(records):  # These say which recipe suits the other kind of text.
            (questions_of if kind == "questions" else captions_of)(records[0])
    shares = from_all_processes(probe_images(data, args.process_index, args.world_size))
    findings = check(data, {key: probe for share in shares for key, probe in share.items()}, limits, [kind])
    if findings.summary:
        args.say(f"Checked {source}:\n{listing(findings.summary, None)}")
    if notices or findings.notices:
        args.say(f"Notices:\n{listing([*findings.notices, *notices])}")
    problems = reading.problems + findings.problems
    described = describe(source, problems) + f"\n{SEE_ALL}" * (len(problems) > MAX_LISTED)
    emptied = [split for split, records in findings.data.items() if not len(records)]
    if problems and (emptied or not data):
        left = (
            f"Nothing usable is left of {' and '.join(emptied)}"
            if emptied
            else "Too little is left to train on"
        )
        raise InputError(f"{described}\n{left}. Fix these.")
    if problems and not args.skip_bad_records:
        raise InputError(f"{described}\n{FIX_OR_SKIP}")
    if problems:
        lost = {
            "bad row": reading.bad_rows,
            "unreadable image": findings.bad_images,
            "long text": findings.long_texts,
        }
        skipped = ", ".join(counted(count, name) for name, count in lost.items() if count)
        args.say(f"{described}\nSkipped {skipped}.")
    return findings.data

"""What each subcommand does. Each imports its own needs, so that --help need not wait for torch."""

import argparse
import json
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from tqdm import tqdm

from hf_multiloss.cli.output import lines_of
from hf_multiloss.common.errors import InputError, counted, listing
from hf_multiloss.common.run_files import REPORT
from hf_multiloss.data.bad_records import FIX_OR_SKIP
from hf_multiloss.data.lengths import WITHOUT_A_MODEL
from hf_multiloss.data.options import options_in


def run_check(options: argparse.Namespace) -> None:
    from hf_multiloss.data.check import check, collecting_notices, probe_images, samples_of
    from hf_multiloss.data.load import read_source

    with collecting_notices() as notices:
        reading = read_source(options.data, options_in(options))
    if options.model_name_or_path:
        from hf_multiloss.models.text_limits import open_text_limits

        limits = open_text_limits(options.model_name_or_path, options.prompt)
    else:
        limits = WITHOUT_A_MODEL
        notices.append("Words were counted, not tokens. --model gives exact lengths and the unknown tokens.")
    findings = check(reading.data, probe_images(reading.data), limits)
    problems = reading.problems + findings.problems
    sections = {
        "Read as": reading.layouts,
        "Samples": list(samples_of(reading.data)),
        "Usable": findings.summary,
        "Repeats": findings.repeats,
        "Notices": findings.notices + notices,
        "Problems": problems,
    }
    print(
        "\n".join(f"{title}:\n{listing(lines, None)}" for title, lines in sections.items() if lines),
        flush=True,
    )
    if problems:
        raise InputError(f"{options.data} has {counted(len(problems), 'problem')}. {FIX_OR_SKIP}")
    print("No problems found.")


def run_audit(options: argparse.Namespace) -> None:
    from hf_multiloss.auditing.audit import audit
    from hf_multiloss.auditing.files import CLEAN, PAGE

    with _plain_warnings():
        findings = audit(**{name: value for name, value in vars(options).items() if name != "run"})
    folder = Path(options.output_dir)
    print(*findings.summary(), f"\nLook at them in a browser: {folder / PAGE}", sep="\n")
    if findings.suspects:
        print(f"Train without the suspects: --dataset_name {shlex.quote(str(folder / CLEAN))}")


def run_convert(options: argparse.Namespace) -> None:
    from hf_multiloss.models.convert.convert import convert

    names = ("tokenizer", "prompt", "vision_heads", "text_heads")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    print("\n".join(convert(Path(options.file), Path(options.output_dir), **given)))


def run_report(options: argparse.Namespace) -> None:
    from hf_multiloss.reporting.report import write_report_or_raise

    runs = [Path(run) for run in options.runs]
    target = Path(options.output or ("comparison.html" if runs[1:] else runs[0] / REPORT))
    write_report_or_raise(runs, target, is_named=bool(options.output))
    print(target)


def run_predict(options: argparse.Namespace) -> None:
    from hf_multiloss.data.images import image_names

    if not (options.images or options.index):
        raise InputError("Give image files or folders after the model, or an --index to search.")
    files = image_names(options.images)

    from hf_multiloss.cli.predict import Inputs, predict_rows
    from hf_multiloss.inference.predictor import Predictor

    broken = []

    def pass_over(error: InputError) -> None:
        broken.append(error)
        tqdm.write(f"warning: passed over {error}", file=sys.stderr)

    predictor = Predictor.from_pretrained(options.model, options.device, options.precision)
    rows, shown = predict_rows(predictor, Inputs(files, options.batch_size, pass_over), vars(options))
    with _plain_warnings():
        for line in lines_of(rows, options.format, shown):
            tqdm.write(line, file=sys.stdout)
    if broken:
        raise InputError(
            f"{counted(len(broken), 'image')} of {len(files):,} could not be read:\n{listing(broken)}"
        )


def run_evaluate(options: argparse.Namespace) -> None:
    from hf_multiloss.experiment.scoring.evaluate import evaluate

    given = {name: value for name, value in vars(options).items() if name not in ("run", "format")}
    with _plain_warnings(), redirect_stdout(sys.stderr):
        scores = evaluate(**given)
    print(json.dumps(scores.to_dict(), indent=2) if options.format == "json" else scores)


def run_mix(options: argparse.Namespace) -> None:
    from hf_multiloss.experiment.mixing import mix

    given = {name: value for name, value in vars(options).items() if name != "run" and value is not None}
    if lost := mix(**given):
        print(
            f"The run built {', '.join(lost)}. They fit only the trained model, so the mix cannot use them."
        )
    print(f'Saved "{options.output_dir}". Score it with `hf-multiloss evaluate`.')


def run_push(options: argparse.Namespace) -> None:
    from hf_multiloss.experiment.pushing import push

    given = {name: value for name, value in vars(options).items() if name != "run"}
    given["hub_private_repo"] = {"true": True, "false": False}.get(options.hub_private_repo)
    print(push(**given))


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Without the line of our code, and above any progress bar."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
        yield

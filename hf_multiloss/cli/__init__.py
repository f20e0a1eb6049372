"""The `hf-multiloss` command."""

import argparse
import json
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import product
from pathlib import Path

from tqdm import tqdm

from hf_multiloss.common.errors import InputError, counted, exit_on_input_error, listing
from hf_multiloss.common.flags import Parser
from hf_multiloss.common.run_files import REPORT
from hf_multiloss.data.bad_records import FIX_OR_SKIP
from hf_multiloss.data.lengths import WITHOUT_A_MODEL
from hf_multiloss.data.options import DataOptions, options_in
from hf_multiloss.tasks import LARGE_CAPTIONER

PRECISIONS = {
    "bf16": "the default on a GPU that has it, and faster on a CPU that has it",
    "fp16": "the default on other GPUs",
    "fp32": "the default on a CPU",
}
DEVICE_HELP = "such as cpu or cuda:1; by default the accelerator, if any"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="hf-multiloss", description="Check or audit data, convert a checkpoint, or use a trained model."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None], about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        added.set_defaults(run=run)
        return added

    predict = command("predict", _predict, "caption, question, search, match or classify images")
    predict.add_argument("model", metavar="MODEL", help="a run's folder, or a Hub name")
    predict.add_argument("images", metavar="IMAGES", nargs="+", help="image files, or folders to search")
    predict.add_argument("--format", choices=["text", "jsonl"], default="text")
    predict.add_argument("--batch_size", type=int, default=8)
    predict.add_argument("--device", help=DEVICE_HELP)
    one_precision = predict.add_mutually_exclusive_group()
    for name, about in PRECISIONS.items():
        one_precision.add_argument(
            f"--{name}", dest="precision", action="store_const", const=name, help=about
        )
    job = predict.add_argument_group("what to do, other than caption or use the trained classes")
    one_job = job.add_mutually_exclusive_group()
    one_job.add_argument("--question", action="append", help="ask it of each image; may be repeated")
    one_job.add_argument("--query", help="list the images that fit this text best")
    one_job.add_argument(
        "--match", action="append", metavar="TEXT", help="score it for each image; may be repeated"
    )
    one_job.add_argument("--classes", nargs="+", metavar="TEXT", help="give each image the nearest of these")
    job.add_argument("--answers_file", help="with --question: pick from its lines, or from its JSON list")
    job.add_argument("--top_k", type=int, help="with --query: the number to list; by default 10")
    job.add_argument(
        "--rerank", type=int, help="with --query: the number of best hits to reorder; by default 0"
    )
    saved = predict.add_argument_group("settings that default to those saved with the model")
    saved.add_argument("--prompt")
    saved.add_argument("--num_beams", type=int)
    saved.add_argument("--max_new_tokens", type=int)
    saved.add_argument("--repetition_penalty", type=float)

    check = command("check", _check, "list all that is wrong with a dataset")
    check.add_argument("data", metavar="DATA", help="an annotation file, a folder or a Hub name")
    check.add_argument(
        "--model_name_or_path", "--model", help="count tokens with its tokenizer; no weights are loaded"
    )
    check.add_argument("--prompt", help="text before every caption; by default the model's")

    audit = command("audit", _audit, "find the captions that do not fit their images")
    audit.add_argument("data", metavar="DATA", help="an annotation file, a folder or a Hub name")
    audit.add_argument(
        "--output_dir", metavar="DIR", required=True, help="for the scores, page and clean data"
    )
    audit.add_argument(
        "--model", "--model_name_or_path", default=LARGE_CAPTIONER, help="a captioner; by default %(default)s"
    )
    audit.add_argument("--image_size", type=int, help="side in pixels; by default the model's")
    audit.add_argument("--device", help=DEVICE_HELP)
    audit.add_argument("--skip_bad_records", action="store_true", help="leave out those that cannot be used")
    audit.add_argument("--overwrite_output_dir", action="store_true", help="replace an earlier audit")
    for reads_data, option in product((check, audit), fields(DataOptions)):
        reads_data.add_argument(f"--{option.name}", help=option.metadata["help"])

    report = command("report", _report, "write an HTML report of a run, finished or not, or compare several")
    report.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    report.add_argument("--output", metavar="FILE", help="by default RUN/report.html, or comparison.html")

    convert = command(
        "convert", _convert, "turn a .pth checkpoint of the BLIP authors' code into a model folder"
    )
    convert.add_argument("file", metavar="FILE", help="of pre-training, captioning, retrieval or VQA")
    convert.add_argument("output_dir", metavar="OUTPUT_DIR", help="a new or empty folder")
    convert.add_argument("--tokenizer", help="a folder or a Hub name; by default bert-base-uncased")
    convert.add_argument("--prompt", help="text before every caption; by default the one it was trained with")
    for flag in ("--vision_heads", "--text_heads"):
        convert.add_argument(flag, type=int, help="attention heads; by default the tower's width over 64")

    options = parser.parse_args(arguments)
    with exit_on_input_error():
        options.run(options)


def _check(options: argparse.Namespace) -> None:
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


def _audit(options: argparse.Namespace) -> None:
    from hf_multiloss.auditing.audit import audit
    from hf_multiloss.auditing.files import CLEAN, PAGE

    with _plain_warnings():
        findings = audit(**{name: value for name, value in vars(options).items() if name != "run"})
    folder = Path(options.output_dir)
    print(*findings.summary(), f"\nLook at them in a browser: {folder / PAGE}", sep="\n")
    if findings.suspects:
        print(f"Train without the suspects: --dataset_name {shlex.quote(str(folder / CLEAN))}")


def _convert(options: argparse.Namespace) -> None:
    from hf_multiloss.models.convert.convert import convert

    names = ("tokenizer", "prompt", "vision_heads", "text_heads")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    print("\n".join(convert(Path(options.file), Path(options.output_dir), **given)))


def _report(options: argparse.Namespace) -> None:
    from hf_multiloss.reporting.report import write_report_or_raise

    runs = [Path(run) for run in options.runs]
    target = Path(options.output or ("comparison.html" if runs[1:] else runs[0] / REPORT))
    write_report_or_raise(runs, target, is_named=bool(options.output))
    print(target)


def _predict(options: argparse.Namespace) -> None:
    # Imported here, so that --help and a mistyped path need not wait for torch.
    from hf_multiloss.data.images import find_images

    paths = find_images(options.images)

    from hf_multiloss.cli.predict import predict_rows
    from hf_multiloss.inference.predictor import Predictor

    predictor = Predictor.from_pretrained(options.model, options.device, options.precision)
    rows, shown = predict_rows(predictor, tqdm(paths, unit="image", delay=1), vars(options))
    with _plain_warnings():
        for row in rows:
            cells = (f"{row[name]:.4f}" if name == "score" else row[name] for name in shown)
            line = json.dumps(row, ensure_ascii=False) if options.format == "jsonl" else "\t".join(cells)
            tqdm.write(line, file=sys.stdout)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Without the line of our code, and above any progress bar."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", file=sys.stderr)
        yield

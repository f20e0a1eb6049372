"""The `hf-multiloss` command and its flags."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import product

from hf_multiloss.cli import commands
from hf_multiloss.cli.output import FORMATS
from hf_multiloss.common.errors import exit_on_input_error
from hf_multiloss.common.flags import Parser
from hf_multiloss.data.options import DataOptions
from hf_multiloss.tasks import LARGE_CAPTIONER

PRECISIONS = {
    "bf16": "the default on a GPU that has it, and faster on a CPU that has it",
    "fp16": "the default on other GPUs",
    "fp32": "the default on a CPU",
}
DEVICE_HELP = "such as cpu or cuda:1; by default the accelerator, if any"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="hf-multiloss", description="Check or audit data, or use, score, publish or convert a model."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None], about: str) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        added.set_defaults(run=run)
        return added

    predict = command("predict", commands.run_predict, "caption, question, search, match or classify images")
    predict.add_argument("model", metavar="MODEL", help="a run's folder, or a Hub name")
    predict.add_argument("images", metavar="IMAGES", nargs="*", help="image files, or folders to search")
    predict.add_argument("--format", choices=FORMATS, default="text")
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
    one_job.add_argument("--query", action="append", help="list the images that fit it best; may be repeated")
    one_job.add_argument(
        "--match", action="append", metavar="TEXT", help="score it for each image; may be repeated"
    )
    one_job.add_argument("--classes", nargs="+", metavar="TEXT", help="give each image the nearest of these")
    job.add_argument("--query_image", action="append", metavar="IMAGE", help="list the images most like it")
    job.add_argument("--index", metavar="FILE", help="keep the images' embeddings there, for later searches")
    job.add_argument("--answers_file", help="with --question: pick from its lines, or from its JSON list")
    job.add_argument("--top_k", type=int, help="with --query: the number to list; by default 10")
    job.add_argument(
        "--rerank", type=int, help="with --query: the number of best hits to reorder; by default 0"
    )
    captions = predict.add_argument_group("captions")
    captions.add_argument(
        "--sidecar", choices=["txt", "caption"], help="write a file beside each image that lacks one"
    )
    captions.add_argument(
        "--overwrite", action="store_true", default=None, help="with --sidecar: replace them"
    )
    captions.add_argument("--samples", type=int, help="draw this many for each image, in place of the best")
    captions.add_argument("--seed", type=int, help="with --samples; by default 0")
    saved = predict.add_argument_group("settings that default to those saved with the model")
    saved.add_argument("--prompt")
    saved.add_argument("--num_beams", type=int)
    saved.add_argument("--max_new_tokens", type=int)
    saved.add_argument("--repetition_penalty", type=float)

    check = command("check", commands.run_check, "list all that is wrong with a dataset")
    check.add_argument("data", metavar="DATA", help="an annotation file, a folder or a Hub name")
    check.add_argument(
        "--model_name_or_path", "--model", help="count tokens with its tokenizer; no weights are loaded"
    )
    check.add_argument("--prompt", help="text before every caption; by default the model's")

    audit = command("audit", commands.run_audit, "find the captions that do not fit their images")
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

    evaluate = command("evaluate", commands.run_evaluate, "score a model on a dataset, or compare two")
    evaluate.add_argument("models", metavar="MODEL", nargs="+", help="one or two folders or Hub names")
    evaluate.add_argument("data", metavar="DATA", help="an annotation file, a folder or a Hub name")
    evaluate.add_argument("--split", help="by default test, or else validation, or else all there is")
    evaluate.add_argument("--format", choices=["text", "json"], default="text")
    evaluate.add_argument("--report", metavar="FILE", help="also write a page with the worst predictions")
    evaluate.add_argument("--answers_file", help="pick from its lines, or from its JSON list")
    evaluate.add_argument("--labels_file", help="a table of image and label")
    evaluate.add_argument("--max_eval_samples", type=int, help="score a random subset of this many images")
    evaluate.add_argument(
        "--rerank_top_k", type=int, default=0, help="also score searches with this many reordered"
    )
    evaluate.add_argument("--batch_size", type=int, default=8)
    evaluate.add_argument("--use_cpu", action="store_true", help="even if there is an accelerator")
    evaluate.add_argument("--bf16", action="store_true", default=None, help=PRECISIONS["bf16"])
    evaluate.add_argument(
        "--skip_bad_records", action="store_true", help="leave out those that cannot be used"
    )
    for reads_data, option in product((check, audit, evaluate), fields(DataOptions)):
        reads_data.add_argument(f"--{option.name}", help=option.metadata["help"])

    push = command("push", commands.run_push, "publish a finished run on the Hub, with its card")
    push.add_argument("run_folder", metavar="RUN", help="a run's folder")
    push.add_argument(
        "repo", metavar="REPO", nargs="?", help="a recipe's --hub_model_id; by default the folder's name"
    )
    push.add_argument(
        "--hub_private_repo",
        type=str.lower,
        choices=["true", "false"],
        help="a new one is private unless false; true also refuses a public one",
    )
    push.add_argument("--hub_revision", help="a branch")
    push.add_argument("--overwrite_hub_model", action="store_true", help="replace another run's model")
    push.add_argument("--push_any_result", action="store_true", help="also one that is unfinished or worse")

    mix = command(
        "mix", commands.run_mix, "move a trained model back towards its start, so that it forgets less"
    )
    mix.add_argument("start", metavar="START", help="the model that the run started from")
    mix.add_argument("trained", metavar="TRAINED", help="the run's folder")
    mix.add_argument("output_dir", metavar="OUTPUT_DIR", help="a new or empty folder")
    mix.add_argument("--share", type=float, help="of the starting model; by default 0.25")

    report = command(
        "report", commands.run_report, "write an HTML report of a run, finished or not, or compare several"
    )
    report.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    report.add_argument("--output", metavar="FILE", help="by default RUN/report.html, or comparison.html")

    convert = command(
        "convert",
        commands.run_convert,
        "turn a .pth checkpoint of the BLIP authors' code into a model folder",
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

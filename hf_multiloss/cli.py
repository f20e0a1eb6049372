"""The `hf-multiloss` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from hf_multiloss.data.errors import exit_on_input_error


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="hf-multiloss", description="Use a model trained with hf_multiloss."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    predict = commands.add_parser("predict", help="caption images", description="Caption images.")
    predict.set_defaults(run=_predict)
    predict.add_argument("model", metavar="MODEL", help="a run's folder, or a Hub name")
    predict.add_argument("images", metavar="IMAGES", nargs="+", help="image files, or folders to search")
    predict.add_argument("--format", choices=["text", "jsonl"], default="text")
    predict.add_argument("--batch_size", type=int, default=8)
    predict.add_argument("--device", help="such as cpu or cuda:1; by default the accelerator, if any")
    saved = predict.add_argument_group("settings that default to those saved with the model")
    saved.add_argument("--prompt")
    saved.add_argument("--num_beams", type=int)
    saved.add_argument("--max_new_tokens", type=int)
    saved.add_argument("--repetition_penalty", type=float)

    options = parser.parse_args(arguments)
    with exit_on_input_error():
        options.run(options)


def _predict(options: argparse.Namespace) -> None:
    # Imported here, so that --help and a mistyped path need not wait for torch.
    from hf_multiloss.data.images import find_images

    paths = find_images(options.images)

    from tqdm import tqdm

    from hf_multiloss.inference.predictor import Predictor

    captions = Predictor.from_pretrained(options.model, options.device).stream_captions(
        paths,
        batch_size=options.batch_size,
        prompt=options.prompt,
        num_beams=options.num_beams,
        max_new_tokens=options.max_new_tokens,
        repetition_penalty=options.repetition_penalty,
    )
    for path, caption in zip(paths, tqdm(captions, total=len(paths), unit="image"), strict=True):
        row = {"image": str(path), "caption": caption.text, "score": caption.score}
        line = json.dumps(row, ensure_ascii=False) if options.format == "jsonl" else f"{path}\t{caption.text}"
        tqdm.write(line, file=sys.stdout)

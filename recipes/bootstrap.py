"""Fine-tune a captioner on noisy captions, and on images that have none.

accelerate launch recipes/bootstrap.py  # the offline demo
accelerate launch recipes/bootstrap.py --dataset_name my-photos/ --unlabeled_images more-photos/

Any other flag is one of recipes/caption.py, and holds for both rounds of training.
"""

import argparse

from hf_multiloss import exit_on_input_error
from hf_multiloss.bootstrapping.stages import Bootstrap
from hf_multiloss.common.flags import Parser
from hf_multiloss.tasks import LARGE_CAPTIONER


@exit_on_input_error()
def main(arguments: list[str] | None = None) -> None:
    parser = Parser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--unlabeled_images", nargs="+", default=[], metavar="FOLDER", help="images that have no captions"
    )
    own, flags = parser.parse_known_args(arguments)

    run = Bootstrap(flags, own.unlabeled_images, LARGE_CAPTIONER)
    with run.locked():
        clean, doubted_images = run.audit()
        run.train_captioner(clean)
        written = run.write_captions(doubted_images, clean)
        run.train_on(clean, written)


if __name__ == "__main__":
    main()

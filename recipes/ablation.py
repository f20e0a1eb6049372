"""Show what each loss buys: train a task with and without each one, over several seeds, and compare.

accelerate launch recipes/ablation.py --task caption                            # on the demo's scenes
accelerate launch recipes/ablation.py --task caption --dataset_name my-photos/  # on your own images

Any other flag goes to the task's recipe. Repeat a command with its --output_dir to go on where it stopped.
"""

import argparse
from importlib import import_module

from hf_multiloss import exit_on_input_error
from hf_multiloss.ablation.runs import Ablation
from hf_multiloss.common.flags import Parser
from hf_multiloss.tasks import TASKS


@exit_on_input_error()
def main(arguments: list[str] | None = None) -> None:
    parser = Parser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--task", choices=list(TASKS), default="caption")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--metrics", nargs="+", help="the table's columns; by default the task's main ones")
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument(
        "--settings",
        nargs="+",
        help='what to compare with all losses, such as no-itm lm=1 "all --loss_balancing gradient"; '
        "by default each loss is left out in turn",
    )
    rows.add_argument("--subsets", action="store_true", help="train every subset of the losses")
    own, flags = parser.parse_known_args(arguments)

    recipe = import_module(f"hf_multiloss.recipes.{own.task}")
    ablation = Ablation(own.task, flags, own.seeds, own.settings, own.subsets)
    ablation.train(recipe.main)
    ablation.report(own.metrics or TASKS[own.task].metrics)


if __name__ == "__main__":
    main()

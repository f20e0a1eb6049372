"""What bootstrapping wins back from wrong captions, and what it gains from uncaptioned images.

python -m tests.benchmarks.bootstrap DATA OUTPUT_FOLDER --images 240 --captions 1 --steps 45 --image_size 224

DATA needs train, validation and test splits. Other flags go to both recipes. Finished runs are not repeated.
The caption recipe gets the steps of both rounds of bootstrapping, so that neither wins by training longer.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path

from hf_multiloss import load_image_text
from hf_multiloss.auditing.files import json_line
from hf_multiloss.data.splits import sample
from recipes import bootstrap, caption
from tests.benchmarks.noise import spoiled

CASES = ("clean", "swaps", "boilerplate", "uncaptioned")


def training_records(records, options, case, seed):
    rng = random.Random(seed)
    drawn = [
        one | {"captions": rng.sample(one["captions"], options.captions)}
        for one in sample(records, options.images, seed)
    ]
    return spoiled(drawn, options.wrong, case, seed)[0] if case in ("swaps", "boilerplate") else drawn


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:3])
    parser.add_argument("--images", type=int, default=240)
    parser.add_argument("--captions", type=int, default=1, help="of each training image")
    parser.add_argument("--steps", type=int, default=45, help="of each round")
    parser.add_argument("--wrong", type=float, default=0.4)
    options, flags = parser.parse_known_args(arguments)
    data, table = load_image_text(options.data), []
    options.folder.mkdir(parents=True, exist_ok=True)

    for seed, case in product(options.seeds, options.cases):
        file = options.folder / f"{case}-{seed}.jsonl"
        splits = data | {"train": training_records(data["train"], options, case, seed)}
        file.write_text("".join(json_line(one | {"split": name}) for name in splits for one in splits[name]))
        # The recipe passes over the images of that folder which the data names.
        others = [f"--unlabeled_images={Path(data['train'][0]['image']).parent}"] * (case == "uncaptioned")
        row = {"seed": seed, "case": case}
        for name, recipe, own in (
            ("caption", caption, [f"--max_steps={2 * options.steps}"]),
            ("bootstrap", bootstrap, [f"--max_steps={options.steps}", *others]),
        ):
            run = options.folder / f"{case}-{seed}-{name}"
            own += [f"--dataset_name={file}", f"--output_dir={run}", f"--seed={seed}", "--do_predict"]
            if not (run / "all_results.json").exists():
                recipe.main([*own, "--resume_from_checkpoint=true", *flags])
            row[name] = round(json.loads((run / "all_results.json").read_text())["test_cider"], 3)
        table.append(row)
    print("\nTest CIDEr", *table, sep="\n")


if __name__ == "__main__":
    main()

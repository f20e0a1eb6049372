"""What wrong captions cost a captioner, and how much of it bootstrapping wins back.

python -m tests.benchmarks.bootstrap DATA OUTPUT_FOLDER --seeds 1 2 3 --image_size 224 --freeze_vision

DATA needs train, validation and test splits. Other flags go to both recipes. Finished runs are not repeated.
"""

import argparse
import json
from itertools import product
from pathlib import Path

from hf_multiloss import load_image_text
from hf_multiloss.auditing.files import json_line
from hf_multiloss.data.splits import sample
from recipes import bootstrap, caption
from tests.benchmarks.noise import spoiled

NOISES = ("none", "swaps", "boilerplate")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--noises", nargs="+", choices=NOISES, default=NOISES)
    parser.add_argument("--images", type=int, default=320)
    parser.add_argument("--wrong", type=float, default=0.4)
    options, flags = parser.parse_known_args()
    data, table = load_image_text(options.data), []
    options.folder.mkdir(parents=True, exist_ok=True)

    for seed, noise in product(options.seeds, options.noises):
        drawn, file = sample(data["train"], options.images, seed), options.folder / f"{noise}-{seed}.jsonl"
        splits = data | {"train": spoiled(drawn, options.wrong * (noise != "none"), noise, seed)[0]}
        file.write_text("".join(json_line(one | {"split": name}) for name in splits for one in splits[name]))
        row = {"seed": seed, "noise": noise}
        for name, recipe in (("caption", caption), ("bootstrap", bootstrap)):
            run = options.folder / f"{noise}-{seed}-{name}"
            own = [f"--dataset_name={file}", f"--output_dir={run}", f"--seed={seed}", "--do_predict"]
            if not (run / "all_results.json").exists():
                recipe.main([*own, "--resume_from_checkpoint=true", *flags])
            row[name] = round(json.loads((run / "all_results.json").read_text())["test_cider"], 3)
        table.append(row)
    print("\nTest CIDEr", *table, sep="\n")


if __name__ == "__main__":
    main()

"""A recipe's --help: the flags that this package adds or changes, by topic."""

import re
import textwrap
from dataclasses import fields

from transformers import TrainingArguments

WIDTH, INDENT = 110, 30
# A flag is under the first topic that matches its name.
TOPICS = {
    "Data": r"dataset|column|_split|image_folder|_file$|_samples|hold_out|streaming|skip_bad|augment",
    "Model": r"model_name|image_size|freeze|peft|lora|vocabulary|^prompt",
    "Losses": r"loss|monitor|normalize|temperature|itc_|smoothing|head_fit|head_warmup|compared",
    "Training": r"rate|warmup|decay|epochs|max_steps|batch_size|accumulation_steps|seed|config",
    "Evaluation": r"eval|predict|beams|new_tokens|penalty|candidates|rerank|best_model",
    "Saving and publishing": r"output|save|resume|hub|push|report|logging_steps",
    "Memory and speed": r"",
}
# Of `TrainingArguments`, those that most runs set.
USUAL = {
    "num_train_epochs": "Passes over the data.",
    "max_steps": "Steps to train for, in place of epochs.",
    "per_device_train_batch_size": "Images in a batch.",
    "gradient_accumulation_steps": "Batches in a step.",
    "seed": "Of the order, the crops and new weights.",
    "do_predict": "Also score the test split.",
    "resume_from_checkpoint": "A run's folder to go on from.",
    "push_to_hub": "Publish the result.",
    "hub_model_id": "The repository. By default the folder's name.",
    "use_cpu": "Even if there is an accelerator.",
}
NEVER_SET = (
    "do_train",
    "remove_unused_columns",
    "ddp_find_unused_parameters",
    "logging_nan_inf_filter",
    "logging_first_step",
)


def help_by_topic(*kinds: type) -> str:
    stock = {one.name: one for one in fields(TrainingArguments)}
    lines: dict[str, list[str]] = {topic: [] for topic in TOPICS}
    for one in (one for kind in kinds for one in fields(kind) if one.init and one.name not in NEVER_SET):
        if one.name in USUAL or one is not stock.get(one.name):
            about = USUAL.get(one.name) or one.metadata["help"].replace("%%", "%")
            about += f" ({one.default})" if one.default and one.default != -1 else ""
            topic = next(topic for topic, pattern in TOPICS.items() if re.search(pattern, one.name))
            start = f"  --{one.name}  ".ljust(INDENT)
            lines[topic].append(
                textwrap.fill(about, WIDTH, initial_indent=start, subsequent_indent=" " * INDENT)
            )
    topics = ("\n".join([f"{topic}:", *own]) for topic, own in lines.items())
    ending = "Defaults are in brackets. Every flag of TrainingArguments works too: --help_all lists them all."
    return "\n\n".join(["usage: accelerate launch RECIPE --dataset_name DATA [flags]", *topics, ending])

"""Publishing a finished run from its folder, by the rules of a recipe's own push."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.run_files import EARLIER, LOGS, SETTINGS, checkpoints, read_object
from hf_multiloss.common.staging import CONFIG, write_whole
from hf_multiloss.inference.predictor import load_any_model
from hf_multiloss.models.lora import ADAPTER_FOLDER
from hf_multiloss.publishing.publisher import Outcome, Publisher
from hf_multiloss.reporting.runs import Run, read_runs
from hf_multiloss.training.checkpoints.run_folder import OUR_MODEL, RunFolder

ADAPTER_FILES = tuple(
    f"{ADAPTER_FOLDER}/{name}" for name in ("adapter_config.json", "adapter_model.safetensors")
)


@dataclass
class _Wishes:
    """Those of a run's arguments that a publisher reads."""

    output_dir: Path
    hub_model_id: str | None
    hub_private_repo: bool | None
    hub_revision: str | None
    overwrite_hub_model: bool
    push_any_result: bool
    hub_token: str | None
    process_index: int = 0

    def say(self, message: str) -> None:
        print(message, file=sys.stderr)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")


def push(
    run_folder: str | os.PathLike,
    repo: str | None = None,
    *,
    hub_private_repo: bool | None = None,
    hub_revision: str | None = None,
    overwrite_hub_model: bool = False,
    push_any_result: bool = False,
    token: str | None = None,
    **card: Any,
) -> str:
    """Uploads the model with a card, and gives the repository's name. `card` is as for `push_to_hub`."""
    folder = user_path(run_folder)
    config = read_object(folder / CONFIG) if folder.is_dir() else {}
    if "multiloss" not in config:
        raise InputError(
            f'"{folder}" holds no model that a run of ours has saved. Give a finished run\'s folder.'
        )
    wishes = _Wishes(
        folder, repo, hub_private_repo, hub_revision, overwrite_hub_model, push_any_result, token
    )
    with RunFolder(folder).locked():
        outcome, publisher = _outcome_of(folder), Publisher(model := load_any_model(folder), wishes)
        publisher.set_card_options(card)
        if objection := publisher.objection(outcome):
            raise InputError(objection)
        if not outcome.scores:
            wishes.warn("The run has no scores, so nothing shows that it is better than its starting model.")
        name = publisher.open(None, None, None)
        if publisher.mark_model():
            config["multiloss"]["run"] = model.contents.run
            write_whole(folder / CONFIG, json.dumps(config, indent=2) + "\n")
        files = (
            one
            for pattern in (*OUR_MODEL, *ADAPTER_FILES)
            for one in folder.glob(pattern)
            if one.is_file() and one.name != SETTINGS
        )
        publisher.push(
            folder, [one.relative_to(folder).as_posix() for one in files], outcome, "End of training"
        )
    return name


def _outcome_of(folder: Path) -> Outcome:
    """Without saved settings, the logs give the steps and the losses' weights."""
    has_logs = (folder / LOGS).exists() or checkpoints(folder)
    [run] = read_runs([folder]) if has_logs else [Run(folder.name, folder, [], {})]
    weights = {name: ("", points[0][1]) for name, points in run.named("weight_").items()}
    saved = read_object(folder / SETTINGS)
    results = {name: value for name, value in run.results.items() if not re.match(r"[a-z]+_set\d+_", name)}
    in_order = saved.get("scores", {})
    is_part_of_a_run = folder.resolve() in checkpoints(folder.resolve().parent) or (folder / EARLIER).exists()
    return Outcome(
        saved.get("settings", {"steps": run.steps or None}),
        saved.get("losses", weights),
        {name: results[name] for name in [*in_order, *results] if name in results} or in_order,
        run.logs,
        (folder / ADAPTER_FOLDER).is_dir(),
        is_part_of_a_run or saved.get("is_unfinished", bool(run.planned_steps)),
    )

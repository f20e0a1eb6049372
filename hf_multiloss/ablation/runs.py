"""Training each setting with each seed, in a folder of its own, unless that has been done."""

import gc
import json
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from hf_multiloss.ablation.settings import Setting, choose_settings
from hf_multiloss.ablation.table import table
from hf_multiloss.common import run_files
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.flags import overridden
from hf_multiloss.common.processes import from_all_processes, on_first_process
from hf_multiloss.common.staging import remove, write_whole
from hf_multiloss.data.fingerprint import Fingerprint
from hf_multiloss.experiment.data import fingerprint_source
from hf_multiloss.experiment.flags import given_flags, parse_flags
from hf_multiloss.reporting.report import write_report
from hf_multiloss.training.arguments.weight_syntax import check_scheduled
from hf_multiloss.training.checkpoints.resume import saved_prompt_and_beams
from hf_multiloss.training.checkpoints.run_folder import RunFolder, last_checkpoint
from hf_multiloss.training.plan.losses import choose_losses

TABLE, COMPARISON, RECORD = "table.md", "comparison.html", "ablation_run.json"
REFUSED = {
    "seed": "give --seeds",
    "push_to_hub": "train the best setting with the task's recipe, and push that",
    "resume_from_checkpoint": "unfinished runs go on by themselves",
}
# They change no result, so a finished run still counts if these differ.
INCIDENTAL = ("config", "cpu_threads", "disable_tqdm", "hub_token", "output_dir", "overwrite_output_dir")


class Ablation:
    """`flags` are those of the task's recipe. Every process must make the same calls."""

    def __init__(
        self,
        task: str,
        flags: Sequence[str],
        seeds: Sequence[int],
        settings: Sequence[str] | None = None,
        subsets: bool = False,
    ) -> None:
        _, self._args = parse_flags(flags, task)
        self._task, self._flags, self._seeds = task, list(flags), list(dict.fromkeys(seeds))
        self._folder = Path(self._args.output_dir)
        self._settings = choose_settings(_weights(task, self._args), settings, subsets)
        # Now, and not after hours of other runs.
        on_first_process(self._claim)
        self._inherited = {} if self._args.overwrite_output_dir else _defaults_of_format_1(self._folder, task)
        self._data = self._fingerprint_data()
        self._identities = {setting: self._identify(setting) for setting in self._settings}
        for setting, seed in product(self._settings, self._seeds):
            self._check_nothing_has_changed(setting, seed)

    def train(self, recipe: Callable[[list[str]], Any]) -> None:
        if self._args.overwrite_output_dir and self._args.process_index == 0:
            # All at once, or after an interruption the rest of the old runs would count as finished.
            for setting, seed in product(self._settings, self._seeds):
                if (folder := RunFolder(self._folder_of(setting, seed))).holds_run():
                    with folder.locked():
                        folder.set_aside()
        for seed, setting in product(self._seeds, self._settings):
            self._run(recipe, setting, seed)
            gc.collect()  # a trainer holds its model in a cycle

    def report(self, metrics: Sequence[str]) -> None:
        if self._args.process_index == 0:
            results = {one.name: [self._results(one, seed) for seed in self._seeds] for one in self._settings}
            text = table(results, metrics, self._seeds)
            write_whole(self._folder / TABLE, text)
            print(f"\n{text}\nThe table is in {self._folder / TABLE}")
            runs = [self._folder_of(setting, self._seeds[0]) for setting in self._settings]
            if write_report(runs, self._folder / COMPARISON):
                print(f"The curves of seed {self._seeds[0]} are in {self._folder / COMPARISON}")

    def _run(self, recipe: Callable[[list[str]], Any], setting: Setting, seed: int) -> None:
        args, folder = self._args, self._folder_of(setting, seed)
        found = _is_finished(folder), last_checkpoint(folder) is not None
        is_done, resumes = from_all_processes(found)[0]
        args.say(f"\n=== {setting.name}, seed {seed}{': finished already' * is_done}")
        if is_done:
            return
        if args.process_index == 0:
            record = {"format": 2, "trained_with": self._identities[setting], "resumed": resumes}
            record |= {"data": self._data[setting], "inherited": self._inherited}
            write_whole(folder / RECORD, json.dumps(record, indent=2) + "\n")
        start = "--resume_from_checkpoint=true" if resumes else "--overwrite_output_dir"
        own = [f"--seed={seed}", f"--output_dir={folder}", start]
        inherited = [
            f"{name}={value}"
            for name, value in self._inherited.items()
            if name not in self._identities[setting]
        ]
        recipe(overridden(self._flags, setting.flags, inherited, own))
        for checkpoint in run_files.checkpoints(folder) if args.process_index == 0 else ():
            remove(checkpoint)  # with them, a dozen runs of the large model would fill 150 GB

    def _identify(self, setting: Setting) -> dict[str, str]:
        """Checks the setting, and gives what decides its results."""
        flags = overridden(self._flags, setting.flags)
        given, (_, args) = given_flags(flags), parse_flags(flags, self._task)
        if refused := [name for name in REFUSED if name in given]:
            raise InputError(f"--{refused[0]} does not apply to an ablation: {REFUSED[refused[0]]}.")
        if args.deepspeed_plugin:
            raise InputError("DeepSpeed would hold on to every run's memory. Launch the ablation without it.")
        check_scheduled(args.weight_points, _weights(self._task, args))
        named = {f"--{name}": value for name, value in given.items() if name not in INCIDENTAL}
        facts = {"--task": self._task, "number of processes": args.world_size, "precision": args.precision}
        return {name: str(value) for name, value in (named | facts).items()}

    def _claim(self) -> None:
        RunFolder(self._folder).claim(resume=None, overwrite=False)
        if (self._folder / TABLE).exists() and not any(self._folder.glob(f"*/seed-*/{RECORD}")):
            raise InputError(
                f'"{self._folder / TABLE}" would be replaced. Choose another --output_dir, or move it.'
            )

    def _fingerprint_data(self) -> dict[Setting, dict[str, Fingerprint]]:
        """Each source is read once, though a setting may name its own."""
        recipes = {
            one: parse_flags(overridden(self._flags, one.flags), self._task)[0] for one in self._settings
        }
        distinct = {repr(recipe): recipe for recipe in recipes.values()}
        found = {key: fingerprint_source(recipe) for key, recipe in distinct.items()}
        return {setting: found[repr(recipe)] for setting, recipe in recipes.items()}

    def _check_nothing_has_changed(self, setting: Setting, seed: int) -> None:
        folder, now = self._folder_of(setting, seed), self._identities[setting]
        if _has_progress(folder) and not self._args.overwrite_output_dir:
            record, data = run_files.read_object(folder / RECORD), self._data[setting]
            then = record.get("trained_with", {})
            differing = sorted(name for name in then | now if then.get(name) != now.get(name))
            earlier = {split: Fingerprint(*one) for split, one in record.get("data", data).items()}
            if earlier.keys() != data.keys() or not all(data[one].matches(earlier[one]) for one in data):
                differing.append("dataset: its records have changed")
            if differing:
                raise InputError(
                    f'"{folder}" was trained with another {differing[0]}. Choose another --output_dir, or '
                    "train all runs again with --overwrite_output_dir."
                )

    def _results(self, setting: Setting, seed: int) -> dict[str, float]:
        folder = self._folder_of(setting, seed)
        results = run_files.read_object(folder / run_files.METRICS)
        if run_files.read_object(folder / RECORD).get("resumed"):  # it timed only its last part
            results.pop("train_runtime", None)
        return results

    def _folder_of(self, setting: Setting, seed: int) -> Path:
        return self._folder / setting.folder / f"seed-{seed}"


def _is_finished(folder: Path) -> bool:
    return (folder / run_files.METRICS).exists() and not (folder / run_files.EARLIER).exists()


def _has_progress(folder: Path) -> bool:
    return _is_finished(folder) or bool(run_files.checkpoints(folder))


def _defaults_of_format_1(ablation: Path, task: str) -> dict[str, Any]:
    """The flags that give new rows the validation images, prompt and beams of the rows that are there."""
    flags: dict[str, Any] = {}
    for folder in filter(_has_progress, ablation.glob("*/seed-*")):
        record, model = run_files.read_object(folder / RECORD), last_checkpoint(folder) or folder
        flags |= record.get("inherited", {})
        if record.get("format") == 1:
            prompt, beams = saved_prompt_and_beams(model)
            used = {
                "--hold_out_by_position": True,
                "--prompt": prompt if task == "caption" else None,
                "--num_beams": beams,
            }
            flags |= {
                name: one
                for name, one in used.items()
                if one is not None and name not in record["trained_with"]
            }
    return flags


def _weights(task: str, args: Any) -> dict[str, float]:
    losses, weights = choose_losses(task, args)
    return {name: weight for name, loss in losses.items() if (weight := weights.get(name, loss.weight))}

"""The stages of `recipes/bootstrap.py`. Each leaves files, and is passed over if they are there."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hf_multiloss.auditing import files
from hf_multiloss.auditing.audit import audit_with
from hf_multiloss.auditing.evidence import FEWEST_IMAGES
from hf_multiloss.auditing.judge import Judge
from hf_multiloss.bootstrapping.demo import DEMO_FLAGS, DemoData
from hf_multiloss.bootstrapping.unlabeled import find_unlabeled
from hf_multiloss.bootstrapping.workshop import Workshop
from hf_multiloss.bootstrapping.writing import LEAST_SCORE, judge_captions, sample_captions
from hf_multiloss.common import run_files
from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.precision import autocast
from hf_multiloss.common.processes import on_first_process
from hf_multiloss.common.staging import remove, write_whole
from hf_multiloss.data.fingerprint import Fingerprint
from hf_multiloss.data.records import MODEL_WRITTEN, Record
from hf_multiloss.experiment.data import load_splits
from hf_multiloss.experiment.flags import parse_flags
from hf_multiloss.experiment.models import load_model
from hf_multiloss.experiment.results import save_results, write_results
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints.run_folder import RunFolder, last_checkpoint
from hf_multiloss.training.hardware.device import use_cpu_threads
from hf_multiloss.training.plan.losses import read_options
from hf_multiloss.training.trainer import MultiLossTrainer

# The first round only has to write. So the heads are still new in the second, which solves for them.
CAPTIONS_ONLY: dict[str, Any] = {
    "loss_weights": "lm=1",
    "loss_schedule": None,
    "loss_balancing": "fixed",
    "metric_for_best_model": None,
    "greater_is_better": None,
    "push_to_hub": False,
    "do_predict": False,
}
# Finished stages depend on these. A round of training checks the other flags itself as it resumes.
FOR_ALL_STAGES = ("dataset_name", "image_folder", "model_name_or_path", "image_size", "seed")


class Bootstrap:
    """`flags` are those of the caption recipe. Every process must make the same calls."""

    def __init__(self, flags: Sequence[str], unlabeled: Sequence[str], default_model: str) -> None:
        recipe, args = self._recipe, self._args = parse_flags(flags, "caption", default_model, DEMO_FLAGS)
        self._shop, resumes = Workshop(args.output_dir), _resumes(args)
        if recipe.streaming or args.deepspeed_plugin:
            raise InputError("Bootstrapping works with neither --streaming nor DeepSpeed. Leave it out.")
        if recipe.eval_dataset_name:
            raise InputError("Bootstrapping scores no other set. Use `hf-multiloss evaluate` on its result.")
        if any("class" in options for options in read_options(args.losses).values()):
            raise InputError(
                "Uncaptioned images have no labels or other fields, so --losses cannot add a loss."
            )
        if args.device.type == "cpu":
            use_cpu_threads(args.cpu_threads)
        read = recipe.model_name_or_path, [*recipe.sources, recipe.image_folder, *unlabeled]
        goes_on = on_first_process(lambda: self._shop.claim(resumes, args.overwrite_output_dir, *read))

        self._data = load_splits(
            recipe, replace(args, resume_from_checkpoint=None, overwrite_output_dir=True)
        )
        demo = self._demo = DemoData.of(self._data["train"]) if recipe.starts_from_nothing else None
        self._data["train"] = demo.captioned if demo else self._data["train"]
        found = find_unlabeled(unlabeled, self._data, recipe, args)
        self._unlabeled = [*found.values(), *(demo.unlabeled if demo else ())]

        given = vars(recipe) | vars(args)
        facts: dict[str, Any] = {f"--{name}": given[name] for name in FOR_ALL_STAGES}
        facts |= {"uncaptioned images": stable_key(*found.values(), *found)}
        facts |= {f"{name} data": [*Fingerprint.of(self._data[name])] for name in ("train", "validation")}
        on_first_process(lambda: (self._shop.go_on if goes_on else self._shop.begin)(facts))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as held:
            on_first_process(lambda: held.enter_context(RunFolder(self._shop.path).locked()))
            yield

    def audit(self) -> tuple[list[Record], list[str]]:
        """The training records without their suspect captions, and the images that have lost any."""
        shop = self._shop
        if self._demo:
            self._args.say("\n=== For the demo: a starting model, trained on other scenes")
            self._train_captioner(self._demo.pretraining, shop.start)
            self._recipe.model_name_or_path = str(shop.start)
        if not self._has(shop.judge, "Finding wrong captions"):
            with self._inferring() as model:
                findings = audit_with(*model, {"train": self._data["train"]}, shop.audit, "the training data")
            self._args.say("\n".join([*findings.summary(), f"They are shown in {shop.audit / files.PAGE}"]))
            on_first_process(lambda: findings.judge.save(shop.judge))
        clean = list(self._audited(files.CLEAN))
        if len(clean) < FEWEST_IMAGES:
            raise InputError(f"The audit leaves only {counted(len(clean), 'image')}. Caption more of them.")
        doubted = (row["image"] for row in self._audited(files.SCORES) if row["suspect"])
        return clean, list(dict.fromkeys(doubted))

    def train_captioner(self, records: Sequence[Record]) -> None:
        self._args.say("\n=== Training a captioner on the rest")
        self._train_captioner(records, self._shop.captioner)

    def write_captions(self, images: Sequence[str], clean: Sequence[Record]) -> dict[str, str]:
        """For these images and the uncaptioned ones. Gives those that the audit's judge accepts, by image.

        The judge reads with the starting model, since a captioner would accept its own mistakes.
        """
        shop, images = self._shop, [*images, *self._unlabeled]
        if not self._has(shop.written, f"Writing captions for {counted(len(images), 'image')}"):
            with self._inferring(shop.captioner) as model:
                texts = sample_captions(*model, images, self._args.seed)
            records = [{"image": one, "captions": [text]} for one, text in zip(images, texts, strict=True)]
            with self._inferring() as model:
                scores = judge_captions(Judge.load(shop.judge), *model, records, clean)
            rows = (
                {"image": image, "caption": text, MODEL_WRITTEN: True, "score": score}
                | {"accepted": score >= LEAST_SCORE and bool(text.strip())}
                for image, text, score in zip(images, texts, scores, strict=True)
            )
            on_first_process(lambda: write_whole(shop.written, "".join(map(files.json_line, rows))))
        saved = zip(images, files.read_lines(shop.written), strict=True)
        kept = {image: row["caption"] for image, row in saved if row["accepted"]}
        self._args.say(f"The filter accepts {len(kept):,} of {len(images):,}. They are in {shop.written}")
        return kept

    def train_on(self, clean: Sequence[Record], written: dict[str, str]) -> None:
        """With all losses, into the run's folder. Its "before" is the starting model."""
        self._args.say("\n=== Training on, with the written captions too")
        first, args = self._shop.captioner, self._args
        scores = run_files.read_object(first / run_files.METRICS)
        del scores["before_loss"]  # it is a total of other losses than this round's
        before = SimpleNamespace(
            metrics={name: value for name, value in scores.items() if name.startswith("before_")},
            predictions=[row["before"] for row in files.read_lines(first / run_files.PREDICTIONS)],
        )
        trainer = self._trainer(_joined(clean, written), Path(args.output_dir), first)
        trainer.adopt_baseline(before.metrics)
        training = trainer.train(report=False)
        trainer.save_model(push=False)
        write_results(trainer, self._data, before, training)
        args.say(
            f'\nWithout written captions, CIDEr was {scores["eval_cider"]:.3f}. That model is "{first}".'
        )
        if args.push_to_hub:
            trainer.push_to_hub(
                save=False, dataset=self._recipe.dataset_name, tags=["model-written-captions"]
            )

    def _train_captioner(self, records: Sequence[Record], folder: Path) -> None:
        if not on_first_process((folder / run_files.METRICS).exists):
            trainer = self._trainer(records, folder, **CAPTIONS_ONLY)
            before = trainer.predict(self._data["validation"], metric_key_prefix="before")
            training = trainer.train(report=False)
            trainer.save_model()
            save_results(trainer, self._data, before, training)
        for checkpoint in run_files.checkpoints(folder) if self._args.process_index == 0 else ():
            remove(checkpoint)

    def _trainer(
        self, records: Sequence[Record], folder: Path, start: Path | None = None, **changes: Any
    ) -> MultiLossTrainer:
        resumes = on_first_process(lambda: last_checkpoint(folder) is not None)
        changes |= {"resume_from_checkpoint": resumes or None, "overwrite_output_dir": not resumes}
        args = replace(self._args, output_dir=str(folder), **changes)
        model, processor = self._load(start)
        return MultiLossTrainer(model, args, None, records, self._data["validation"], processor, "caption")

    def _load(self, folder: Path | None) -> tuple[Any, Any]:
        """The starting model, or that of a folder."""
        gc.collect()  # a trainer holds its model in a cycle
        recipe = copy(self._recipe)
        recipe.model_name_or_path = str(folder) if folder else recipe.model_name_or_path
        return load_model(recipe, self._args)

    @contextmanager
    def _inferring(self, folder: Path | None = None) -> Iterator[tuple[Any, Any]]:
        model, processor = self._load(folder)
        with autocast(self._args.device, self._args.precision):
            yield model.to(self._args.device), processor
        model.cpu()  # the caller's name for it outlives the block

    def _audited(self, name: str) -> Iterator[Record]:
        """The rows of one of the audit's files, which names the images that it copied from its own folder."""
        folder = self._shop.audit.absolute()
        return (row | {"image": str(folder / row["image"])} for row in files.read_lines(folder / name))

    def _has(self, result: Path, stage: str) -> bool:
        is_done = on_first_process(result.exists)
        self._args.say(f"\n=== {stage}{': done already' * is_done}")
        return is_done


def _resumes(args: MultiLossArguments) -> bool:
    given = args.resume_from_checkpoint
    if isinstance(given, str) and Path(given).resolve() != Path(args.output_dir).resolve():
        raise InputError("Bootstrapping goes on in its own --output_dir. Give --resume_from_checkpoint true.")
    return bool(given)


def _joined(clean: Sequence[Record], written: dict[str, str]) -> list[Record]:
    """Each written caption goes to its image's first record, or to a new one."""
    waiting, records = dict(written), []
    for record in [*clean, *({"image": image, "captions": []} for image in written)]:
        own = [waiting.pop(record["image"])] if record["image"] in waiting else []
        records.append({**record, "captions": [*record["captions"], *own], MODEL_WRITTEN: own})
    return [record for record in records if record["captions"]]

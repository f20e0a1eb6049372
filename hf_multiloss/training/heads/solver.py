"""Gives the heads that the checkpoint lacks a good start, and keeps them in step with the towers."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import TrainerCallback

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.precision import autocast
from hf_multiloss.common.processes import on_first_process, overwrite
from hf_multiloss.common.run_files import HEAD_SAMPLE
from hf_multiloss.fitting.projections import Pairs, Projections, solve_projections
from hf_multiloss.fitting.states import FEWEST_IMAGES, Affine
from hf_multiloss.losses.contrastive import ContrastiveLoss
from hf_multiloss.losses.similarity import SimilarityLoss
from hf_multiloss.models.base import PROJECTIONS
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.heads import layers
from hf_multiloss.training.heads.misfits import Misfit, misfits
from hf_multiloss.training.heads.sample import Sample, SeenImage
from hf_multiloss.training.step.feature_cache import FeatureCache
from hf_multiloss.training.step.loader import StepLoader

MOST_IMAGES = 1024
FEWEST_AT_THE_START, MOST_AT_THE_START = 64, 256
# A classifier is solved only once, and needs many images of each class. Encoding one costs about a quarter
# of training on it.
MOST_FOR_A_CLASSIFIER, ENCODED_FOR_ONE_TRAINED = 2048, 4


class HeadSolver(TrainerCallback):
    """Its results are the same in every set-up. Every process must make the same calls.

    Training moves the text encoder's states further than a solved projection can bear. So the projections
    are solved again now and then, on the image states that the steps have computed anyway.

    Attributes:
        seconds: Those that the start took.
    """

    def __init__(self, model: ModelHandle, args: MultiLossArguments) -> None:
        self._model, self._args = model, args
        self._seed = stable_key(args.seed, "heads")
        self._sample = Sample(MOST_IMAGES)
        self._last_solved_on: tuple[list[SeenImage], Pairs] | None = None
        self._has_trained = False
        self.seconds = 0.0

    def begin_run(
        self, checkpoint: Path | None, loader: Callable[[], StepLoader], cache: FeatureCache
    ) -> None:
        """Call it before the model is wrapped."""
        model, args, started = self._model.plain, self._args, time.time()
        self._sample = Sample(max(MOST_IMAGES, self._images_at_the_start + args.records_per_step))
        if checkpoint:
            self._sample.load(checkpoint / HEAD_SAMPLE)
        elif self._has_trained:
            self._sample.is_complete = False
        elif model.new_parts:
            solved = []
            if model.unsolved_heads and args.head_fit_images != 0:
                with self._inferring(model):
                    solved = self._start(self._first_steps(loader()), partial(cache.states, keep="once"))
            args.say(_described(model, solved, len(self._sample.images())))
        model.unsolved_heads, self._has_trained, self.seconds = set(), True, time.time() - started

    def remember(self, batch: Mapping[str, Any], states: Tensor | None) -> None:
        """A training step's micro-batch, with the first token of each image."""
        if states is not None and self._follows_towers:
            self._sample.add(batch, states)

    def save(self, checkpoint: Path) -> None:
        if self._follows_towers and not self._args.save_only_model:
            self._sample.save(checkpoint / HEAD_SAMPLE, self._args.should_save)

    def misfits(self) -> list[Misfit]:
        return misfits(*self._last_solved_on) if self._last_solved_on else []

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        if self._is_due(state):
            self._solve_again(optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        """A callback may have ended the run at any step."""
        if not self._is_due(state) and not (args.load_best_model_at_end and state.best_model_checkpoint):
            self._solve_again(optimizer)

    def _is_due(self, state: Any) -> bool:
        """At the last step and at those planned for evaluations, so that no kept model has stale heads."""
        args: Any = self._args
        by_epoch = args.eval_strategy == "epoch"
        is_planned = float(state.epoch).is_integer() if by_epoch else state.global_step % args.eval_steps == 0
        return is_planned or state.global_step >= state.max_steps

    @property
    def _follows_towers(self) -> bool:
        """Not beside a loss of another kind on the embeddings, which may have learned where they lie."""
        model = self._model.plain
        readers = [loss for loss in model.losses.active.values() if loss.parts & set(PROJECTIONS)]
        is_new = set(PROJECTIONS) <= model.new_parts and self._args.head_fit_images != 0
        return is_new and bool(readers) and all(isinstance(loss, SimilarityLoss) for loss in readers)

    @property
    def _images_at_the_start(self) -> int:
        args = self._args
        of_run = args.max_steps * args.records_per_step if args.max_steps > 0 else MOST_FOR_A_CLASSIFIER
        if "classifier" in self._model.plain.new_parts:
            affordable = min(ENCODED_FOR_ONE_TRAINED * of_run, MOST_FOR_A_CLASSIFIER)
        else:
            affordable = min(of_run, MOST_AT_THE_START)
        return args.head_fit_images or max(FEWEST_AT_THE_START, affordable)

    def _first_steps(self, loader: StepLoader) -> Iterable[list[dict[str, Any]]]:
        """With the crops that they will train on, so that a frozen tower's features serve both."""
        args, steps = self._args, len(loader.step_sampler.rounds_per_step())
        count = min(math.ceil(self._images_at_the_start / args.records_per_step), steps)
        is_quiet = args.disable_tqdm or args.process_index > 0
        return tqdm(islice(loader.steps(), count), "Solving for the heads", count, False, disable=is_quiet)

    def _start(self, steps: Iterable[list[dict[str, Any]]], encode: Callable[[Tensor], Tensor]) -> list[str]:
        """Gives the heads that it could solve for. A bad record is passed over: its step will tell of it."""
        model, wanted = self._model.plain, self._model.plain.unsolved_heads
        patches: list[tuple[Tensor, Tensor]] = []
        with_patches: set[int] = set()
        for number, batches in enumerate(steps):
            keeps_patches = (
                "itm_head" in wanted and number * self._args.records_per_step < layers.MATCHES_FOR_ITM
            )
            for batch in batches:
                self._sample.add(batch, (states := encode(batch["pixel_values"]))[:, 0])
                patches += [(batch["image_keys"], states.cpu())] if keeps_patches else []
            with_patches = {one.key for one in self._sample.images()} if keeps_patches else with_patches
        if len(images := self._sample.images()) < FEWEST_IMAGES:
            return []
        for_itm = [one for one in images if one.key in with_patches]
        solved: list[str] = []
        cosines = None
        if model.is_trained(*PROJECTIONS) and wanted - {"classifier"}:
            pairs = self._pairs(model, images)
            if set(PROJECTIONS) <= wanted and (found := self._projections(pairs)):
                self._adopt(found, images, pairs)
                solved += PROJECTIONS
            among = pairs.among(torch.tensor([one.key in with_patches for one in images]))
            cosines = among.cosines(*(_layer(model, name) for name in PROJECTIONS))
        heads = {
            "itm_head": partial(layers.itm_head, model, for_itm, cosines, lambda: patches, self._seed),
            "classifier": partial(layers.classifier, model, images),
        }
        for name, solve in heads.items():
            if name in wanted and (layer := solve()):
                self._set(name, layer)
                solved.append(name)
        return solved

    def _solve_again(self, optimizer: Any) -> None:
        """Projections that have trained on more images than the sample holds stay unless they are worse."""
        if not self._follows_towers or len(images := self._sample.images()) < FEWEST_IMAGES:
            return
        model = self._model.unsharded()
        with self._inferring(model):
            rival = None if self._sample.is_complete else [_layer(model, name) for name in PROJECTIONS]
            found = self._projections(pairs := self._pairs(model, images), rival)
        self._last_solved_on = images, pairs
        if found and found.beats_guessing:
            self._adopt(found, images, pairs)
            zero.take_up_changed_weights(self._args, optimizer)

    def _pairs(self, model: Any, images: list[SeenImage]) -> Pairs:
        return layers.embedded_pairs(model, images, self._args.process_index, self._args.world_size)

    def _projections(self, pairs: Pairs, rival: list[Affine] | None = None) -> Projections | None:
        width = cast(Any, self._model.plain).text_proj.out_features
        return on_first_process(partial(solve_projections, pairs, width, self._seed, rival))

    def _adopt(self, found: Projections, images: list[SeenImage], pairs: Pairs) -> None:
        for name, layer in zip(PROJECTIONS, (found.images, found.texts), strict=True):
            self._set(name, layer)
        for loss in self._model.plain.losses.active.values():
            if isinstance(loss, ContrastiveLoss):
                loss.start_anew(found.temperature, layers.for_the_queue(found, images, pairs))

    def _set(self, name: str, layer: Affine) -> None:
        for kind, values in layer._asdict().items():
            overwrite(self._model.plain.get_parameter(f"{name}.{kind}"), values)

    @contextmanager
    def _inferring(self, model: Any) -> Iterator[None]:
        was_training, args = model.training, self._args
        with torch.no_grad(), autocast(args.device, args.precision), torch.compiler.set_stance("force_eager"):
            try:
                model.eval()
                yield
            finally:
                model.train(was_training)


def _layer(model: Any, name: str) -> Affine:
    return Affine(*(model.get_parameter(f"{name}.{kind}").cpu().double() for kind in Affine._fields))


def _described(model: Any, solved: list[str], images: int) -> str:
    built = [part for part in model.all_parts if part in model.new_parts]
    drawn = [part for part in built if part in model.unsolved_heads and part not in solved]
    fates = [f" Solved for {', '.join(solved)} on {images:,} images."] * bool(solved)
    fates += [f" Starting from random weights: {', '.join(drawn)}."] * bool(drawn)
    return f"The checkpoint lacks {', '.join(built)}, so this run builds them.{''.join(fates)}"

"""Image-text contrastive loss (ITC)."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.losses.info_nce import Positives, Softmax, softmax_both_ways
from hf_multiloss.losses.similarity import SimilarityLoss
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import check_share
from hf_multiloss.objective.teacher import Queue, Teacher
from hf_multiloss.objective.towers import Towers

Direction = Literal["both", "image_to_text", "text_to_image"]

BLIP_MOMENTUM = 0.995


class Ranking(NamedTuple):
    queries: Tensor  # (pairs, dim), divided by the temperature
    items: Tensor
    softmax: Softmax
    positives: Positives
    opinion: Tensor | None = None  # the items' mean under the teacher's softmax


class ContrastiveLoss(SimilarityLoss):
    """InfoNCE over all pairs of the step, as in BLIP (Li et al. 2022). Positives share the target equally.

    Any of the last four options turns a teacher on. In training, the model's embeddings are then compared
    with the teacher's, of this step and of the queue. Evaluation always uses the plain form.

    Args:
        temperature: By default the checkpoint's, or 0.07 if it has none.
        learn_temperature: Train it, within 0.001 and 0.5.
        label_smoothing: The share of the target that is spread over all pairs. 0.1 gives CLIP's form.
        direction: Rank texts for each image, images for each text, or take the mean of both.
        momentum: The share of itself that the teacher keeps at each step; by default 0.995.
        queue_size: The number of earlier pairs to compare with.
        alpha: The teacher's share of the target.
        alpha_warmup_steps: Steps over which that share grows from 0. BLIP takes the first epoch.
    """

    def __init__(
        self,
        weight: float = 1.0,
        temperature: float | None = None,
        learn_temperature: bool = True,
        label_smoothing: float = 0.0,
        direction: Direction = "both",
        momentum: float | None = None,
        queue_size: int = 0,
        alpha: float = 0.0,
        alpha_warmup_steps: int = 0,
    ) -> None:
        super().__init__(weight, temperature, learn_temperature)
        if direction not in get_args(Direction):
            raise InputError(f'The direction "{direction}" is unknown. Choose from {get_args(Direction)}.')
        if min(queue_size, alpha_warmup_steps) < 0:
            raise InputError("The contrastive loss's queue size and warm-up steps cannot be negative.")
        self.direction = direction
        self.label_smoothing = check_share("The contrastive loss's label smoothing", label_smoothing)
        self.has_teacher = momentum is not None or any((queue_size, alpha, alpha_warmup_steps))
        self.momentum = check_share("The teacher's momentum", BLIP_MOMENTUM if momentum is None else momentum)
        self.queue_size = queue_size
        self.alpha = check_share("The teacher's share of the target, alpha,", alpha)
        self.alpha_warmup_steps = alpha_warmup_steps

    def start_step(self, model: Towers) -> None:
        if self.has_teacher:
            Teacher(self.run_state).follow(model, self.momentum)
            self.run_state["step"] = self.run_state.get("step", torch.tensor(-1)) + 1

    def rows_for_step(self, features: Features) -> dict[str, Tensor]:
        return features.pair_embeds_with(Teacher(self.run_state).weights) if self._is_taught else {}

    def forward(self, features: Features) -> Tensor:
        rankings = self._against_teacher(features) if self._is_taught else self._within_step(features)
        hits = [one.positives.include(one.softmax.best) for one in rankings]
        features.log("accuracy", torch.cat(hits).float().mean())
        return torch.stack(list(map(self._info_nce, rankings))).mean()

    def _within_step(self, features: Features) -> list[Ranking]:
        embeds = {"images": features.step_image_embeds, "texts": features.step_text_embeds}
        keys = {"images": features.step.image_keys, "texts": features.step.text_keys}
        temperature = self.temperature()
        queries = {side: rows / temperature for side, rows in embeds.items()}
        softmax = dict(zip(embeds, softmax_both_ways(queries["images"], embeds["texts"]), strict=True))
        return [
            Ranking(
                queries[side],
                embeds[other],
                softmax[side],
                Positives(keys[side], keys[side], keys[other], features.device),
            )
            for side, other in self._sides
        ]

    def _against_teacher(self, features: Features) -> list[Ranking]:
        step, queue = features.step, Queue(self.run_state, self.queue_size)
        student = {"images": features.step_image_embeds, "texts": features.step_text_embeds}
        teacher = features.step_tables | {"images.keys": step.image_keys, "texts.keys": step.text_keys}
        known = queue.behind(teacher)
        rankings = []
        for side, other in self._sides:
            queries, items = student[side] / self.temperature(), known[other]
            keys = teacher[f"{side}.keys"], known[f"{side}.keys"], known[f"{other}.keys"]
            with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
                opinion = self.compare(teacher[side], items).softmax(1) @ items if self.alpha else None
            softmax, _ = softmax_both_ways(queries, items)
            rankings.append(Ranking(queries, items, softmax, Positives(*keys, features.device), opinion))
        if features.ends_step:
            queue.keep(known)
        return rankings

    def _info_nce(self, ranking: Ranking) -> Tensor:
        """A score is linear in its item, so any target's mean score is that of its mean item."""
        queries, items, softmax, positives, opinion = ranking
        target = positives.mean_of(items)
        if opinion is not None:
            grown = int(self.run_state["step"]) / self.alpha_warmup_steps if self.alpha_warmup_steps else 1
            target = target.lerp(opinion, self.alpha * min(1, grown))
        if self.label_smoothing:
            target = target.lerp(items.mean(0), self.label_smoothing)
        return (softmax.log_total - (queries * target).sum(1)).mean()

    @property
    def _is_taught(self) -> bool:
        return self.has_teacher and self.training

    @property
    def _sides(self) -> list[tuple[str, str]]:
        """What ranks, and what is ranked."""
        sides = {"image_to_text": ("images", "texts"), "text_to_image": ("texts", "images")}
        return [pair for name, pair in sides.items() if self.direction in (name, "both")]

"""Image-text contrastive loss (ITC)."""

import math
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.processes import overwrite
from hf_multiloss.common.transfers import upload
from hf_multiloss.losses.blocks import blocks_of
from hf_multiloss.losses.similarity import SimilarityLoss
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import check_share
from hf_multiloss.objective.teacher import Queue, Teacher, recentred
from hf_multiloss.objective.towers import Towers

Direction = Literal["both", "image_to_text", "text_to_image"]

BLIP_MOMENTUM = 0.995


class ContrastiveLoss(SimilarityLoss):
    """InfoNCE over all pairs of the step, as in BLIP (Li et al. 2022). Positives share the target equally.

    Each of `momentum`, `queue_size`, `alpha` and `alpha_warmup_steps` turns a teacher on. In training, the
    model's embeddings are then compared with the teacher's, of this step and of the queue. Evaluation always
    uses the plain form.

    Args:
        temperature: By default the checkpoint's, or 0.07 if it has none.
        learn_temperature: Train it, within 0.001 and 0.5.
        label_smoothing: The share of the target that is spread over all pairs. 0.1 gives CLIP's form.
        direction: Rank texts for each image, images for each text, or take the mean of both.
        momentum: The share of itself that the teacher keeps at each step; by default 0.995.
        queue_size: The number of earlier pairs to compare with.
        alpha: The teacher's share of the target.
        alpha_warmup_steps: Steps over which that share grows from 0. BLIP takes the first epoch.
        recentre_queue: Compare with the queue's embeddings moved to the step's mean, as the presets do.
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
        recentre_queue: bool = False,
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
        self.recentre_queue = recentre_queue
        self.alpha = check_share("The teacher's share of the target, alpha,", alpha)
        self.alpha_warmup_steps = alpha_warmup_steps

    def start_anew(self, temperature: float, pairs: dict[str, Tensor]) -> None:
        """For projections that have been replaced. A temperature that is fixed or was given stays.

        `pairs` fill the queue, or the loss would drop now and then rise with the number of negatives.
        They are `images` and `texts` as embeddings, each with its `.keys`, and the newest is first.
        """
        if isinstance(self.temperature.log, nn.Parameter) and not self._temperature_was_given:
            overwrite(self.temperature.log, torch.tensor(math.log(temperature)))
        state = self.run_state.items()
        self.run_state = {name: value for name, value in state if not name.startswith(("teacher.", "queue."))}
        Queue(self.run_state, self.queue_size).keep(pairs)

    def start_step(self, model: Towers) -> None:
        if self.has_teacher:
            Teacher(self.run_state).follow(model, self.momentum)
            self.run_state["step"] = self.run_state.get("step", torch.tensor(-1)).cpu() + 1

    def rows_for_step(self, features: Features) -> dict[str, Tensor]:
        return features.pair_embeds_with(Teacher(self.run_state).weights) if self._is_taught else {}

    def forward(self, features: Features) -> Tensor:
        step, temperature = features.step, self.temperature()
        student = {"images": features.step_image_embeds, "texts": features.step_text_embeds}
        keys = {"images.keys": step.image_keys, "texts.keys": step.text_keys}
        teacher, queue = features.step_tables, Queue(self.run_state, self.queue_size)
        known = queue.behind(teacher | keys) if self._is_taught else student | keys
        alpha, blocks = self._alpha_now(), []
        for side, other in self._sides:
            queries, items = student[side] / temperature, known[other]
            items = recentred(items, len(queries)) if self.recentre_queue else items
            own_keys, partner_keys = (
                torch.cat([known[f"{one}.keys"], step.undrawn_keys[one]]) for one in (side, other)
            )
            partners = upload(partner_keys.unique(return_inverse=True)[1], features.device)
            own_keys = upload(own_keys, features.device)
            spans = list(blocks_of(queries, len(own_keys)))
            # A large step's scores are computed again in the backward pass, so that no table of all is kept.
            info_nce: Any = (
                partial(checkpoint, self._info_nce, use_reentrant=False) if spans[1:] else self._info_nce
            )
            for span in spans:
                opinions = teacher[side][span] / temperature.detach() if alpha else None
                blocks.append(
                    info_nce(
                        queries[span],
                        items,
                        own_keys[: len(queries)][span],
                        own_keys,
                        partners,
                        opinions,
                        alpha,
                    )
                )
        if self._is_taught and features.ends_step:
            queue.keep(known)
        losses, hits = map(torch.cat, zip(*blocks, strict=True))
        features.log("accuracy", hits.mean())
        return losses.mean()

    def _info_nce(
        self,
        queries: Tensor,
        items: Tensor,
        query_keys: Tensor,
        keys: Tensor,
        partners: Tensor,
        opinions: Tensor | None,
        alpha: float,
    ) -> tuple[Tensor, Tensor]:
        """For each query, its loss and whether it ranks a positive first.

        Pair j joins `keys[j]` with `partners[j]`. The items come from the first pairs, and the others were
        not drawn. `opinions` are a teacher's queries.
        """
        joined = (query_keys[:, None] == keys).to(queries.dtype)
        positives = torch.zeros_like(joined).index_add_(1, partners, joined).clamp_(max=1)
        positives = positives[:, partners[: len(items)]]
        targets = positives / positives.sum(1, keepdim=True)
        with torch.autocast(
            queries.device.type, enabled=False
        ):  # near 1, half-precision cosines round together
            scores = queries @ items.T
            if opinions is not None:
                targets = targets.lerp((opinions @ items.T).softmax(1), alpha)
        losses = F.cross_entropy(scores, targets, reduction="none", label_smoothing=self.label_smoothing)
        return losses, positives.gather(1, scores.argmax(1, keepdim=True))

    def _alpha_now(self) -> float:
        if not self._is_taught:
            return 0.0
        steps = self.alpha_warmup_steps
        return self.alpha * (min(1, int(self.run_state["step"]) / steps) if steps else 1)

    @property
    def _is_taught(self) -> bool:
        return self.has_teacher and self.training

    @property
    def _sides(self) -> list[tuple[str, str]]:
        """What ranks, and what is ranked."""
        sides = {"image_to_text": ("images", "texts"), "text_to_image": ("texts", "images")}
        return [pair for name, pair in sides.items() if self.direction in (name, "both")]

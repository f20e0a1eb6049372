"""What a loss can ask about a micro-batch and its step. Each feature is computed on demand, once."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.transfers import on_host, rows_of, upload
from hf_multiloss.data.batches.ids import class_numbers
from hf_multiloss.objective.autograd import standing_in, with_gradient_of
from hf_multiloss.objective.step import Batch, Place, number_distinct
from hf_multiloss.objective.towers import FusedTowers, Towers

# ITM needs three rows per pair on average, but one image can be the negative of every text in the step.
MATCH_ROWS_PER_PAIR = 4


class TokenPredictions(NamedTuple):
    logits: Tensor  # (targets, vocabulary)
    targets: Tensor  # (targets,)
    weights: Tensor | None  # (targets,) that of each token's answer; None for captions


class Matches(NamedTuple):
    logits: Tensor  # (scored, 2)
    rows: Tensor  # (scored,) which of the rows asked for were scored here; on the CPU


def feature[T](compute: Callable[["Features"], T]) -> Callable[["Features"], T]:
    """Computes once, with a graph even if first asked for under `no_grad`: a later loss may need one."""

    @wraps(compute)
    def get(features: "Features") -> T:
        if compute not in features._computed:
            with torch.set_grad_enabled(features._with_gradient):
                features._computed[compute] = compute(features)
        value = features._computed[compute]
        return value if torch.is_grad_enabled() else recursively_apply(Tensor.detach, value)

    return get


class Features:
    """Features of one micro-batch. Those named `step_...` cover the whole optimizer step.

    Where the step draws from each image's texts, only `batch` and `next_tokens` have them all.

    Attributes:
        batch: The collator's output.
        step: Ids, tokens and counts of the whole step.
        losses: The active losses, by name.
        step_tables: What the running loss's `rows_for_step` gave, for all pairs of the step.
    """

    def __init__(
        self, towers: Towers, batch: Batch, place: Place, losses: Mapping[str, nn.Module], images: Any = None
    ) -> None:
        self.batch = batch
        self.step = place.step
        self.losses = losses
        self.device = batch["input_ids"].device
        self.for_whole_step = False  # whether the loss now running declared `whole_step`
        self.step_tables: dict[str, Tensor] = {}
        self.logged: dict[str, Tensor] = {}
        self._ids = {
            name: on_host(value)
            for name, value in batch.items()
            if isinstance(value, Tensor) and not value.is_floating_point()
        }
        self._towers = cast(FusedTowers, towers)  # a model refuses the losses whose parts it lacks
        self._place = place
        self._given_images, self._has_images = images, False
        self._with_gradient = torch.is_grad_enabled()
        self._computed: dict[Callable, Any] = {}

    @property
    def image_of_text(self) -> Tensor:
        """(texts,) the row of each text's image."""
        return upload(self._drawn("image_of_text"), self.device)

    @property
    def ends_step(self) -> bool:
        """Whether this is the process's last micro-batch of the step."""
        return self._place == self.step.places[-1]

    @property
    def labels(self) -> Tensor:
        """(images,) each image's place among the model's classes, or -1."""
        return upload(self.labels_on_host, self.device)

    @property
    def labels_on_host(self) -> Tensor:
        """The same, to be looked at without waiting for the device."""
        return class_numbers(self._ids["label_keys"], self._towers.classes)

    @property
    @feature
    def images(self) -> Any:
        """The vision tower's output."""
        self._has_images = True
        if self._given_images is not None:
            return self._given_images
        with self._replayable("images"):
            return self._towers.encode_images(self.batch["pixel_values"])

    @property
    def first_tokens(self) -> Tensor | None:
        """(images, width) without gradient, if `images` have been asked for."""
        return self.images.states[:, 0].detach() if self._has_images else None

    @property
    @feature
    def image_embeds(self) -> Tensor:
        """(images, dim), of unit length, in fp32."""
        return F.normalize(self._towers.project_images(self.images).float(), dim=-1)

    @property
    @feature
    def text_embeds(self) -> Tensor:
        """(texts, dim), of unit length, in fp32."""
        with self._replayable("texts"):
            projected = self._towers.project_texts(
                self._drawn("input_ids"), self._drawn("attention_mask").bool()
            )
        return F.normalize(projected.float(), dim=-1)

    @property
    def pair_embeds(self) -> dict[str, Tensor]:
        """Both embeddings with one row per pair: what a micro-batch gives to the step."""
        return {"images": rows_of(self.image_embeds, self._drawn("image_of_text")), "texts": self.text_embeds}

    @torch.compiler.disable  # stand-ins cannot be put in from a compiled region
    @torch.no_grad()
    def pair_embeds_with(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`pair_embeds` with stand-ins for some of the model's weights, and without gradient."""
        same_vision = not any(name.startswith("vision_model.") for name in weights)
        other = Features(
            self._towers, self.batch, self._place, self.losses, self.images if same_vision else None
        )
        with standing_in(self._towers, weights):
            return other.pair_embeds

    @property
    @feature
    def class_logits(self) -> Tensor:
        """(images, classes), in fp32."""
        return self._towers.class_logits(self.images).float()

    @property
    def step_image_embeds(self) -> Tensor:
        """(pairs of the step, dim). An image with five texts stands five times."""
        return self._step_embeds("images")

    @property
    def step_text_embeds(self) -> Tensor:
        """(pairs of the step, dim)."""
        return self._step_embeds("texts")

    @property
    @feature
    def next_tokens(self) -> TokenPredictions:
        """The decoder's prediction of each caption or answer token, with `[SEP]`; no padding, no prompt."""
        batch, images = self._ids, self.images
        with self._replayable("tokens"):
            logits = self._towers.token_logits(images, batch)
        weights = self.batch.get("answer_weights")
        names = ("input_ids", "attention_mask") if weights is None else ("answer_ids", "answer_mask")
        ids, is_target = batch[names[0]], batch[names[1]][:, 1:].bool()
        if weights is not None:
            weights = rows_of(weights, is_target.nonzero()[:, 0])
        return TokenPredictions(logits, upload(ids[:, 1:][is_target], self.device), weights)

    def matches(self, image_pairs: Tensor, text_pairs: Tensor) -> Matches:
        """Scores row i: the image of the step's pair `image_pairs[i]` with the text of `text_pairs[i]`.

        Every micro-batch asks for the same rows and scores those whose image it holds, so patch features
        never travel. Rows that are the same are computed once.
        """
        step = self.step
        slots = step.slot_of_pair[image_pairs]
        rows = (slots == self._place.slot).nonzero().squeeze(1)
        # The same number of chunks everywhere, since ZeRO-3 needs every process to make the same calls.
        room = MATCH_ROWS_PER_PAIR * int(step.slot_of_pair.bincount().max())
        chunks = math.ceil(int(slots.bincount().max()) / room)

        text_ids, pair_of_text = number_distinct(step.text_keys)
        asked = torch.stack([step.image_rows[image_pairs], pair_of_text[text_ids[text_pairs]]], 1)
        distinct, copies = asked[rows].unique(dim=0, return_inverse=True)
        distinct = F.pad(distinct, (0, 0, 0, max(0, chunks - len(distinct))))  # no chunk may be empty

        (input_ids, mask), images = step.texts(distinct[:, 1]), self.images
        # With a graph, as for any feature: the images' keys and values that this computes are kept.
        with self._replayable("matches"), torch.set_grad_enabled(self._with_gradient):
            logits = self._towers.match_logits(images, input_ids, mask, distinct[:, 0], chunks)
        return Matches(rows_of(logits, copies).float(), rows)

    def mean(
        self, values: Tensor, over: Literal["pairs", "images", "texts", "tokens"] | int = "pairs"
    ) -> Tensor:
        """This micro-batch's part of a mean over the step: its sum, divided by the step's count."""
        if self.for_whole_step:
            raise TypeError("A loss with `whole_step = True` sees the whole step: use `values.mean()`.")
        count = self.step.counts[over] if isinstance(over, str) else over / self.step.share_of_pairs
        return values.float().sum() * (1 / count if self._place.pairs else 0.0)

    def field(self, name: str, default: Any = None) -> list[Any]:
        """(images,) each record's value of a field of your own. Without a default, all must have it."""
        records = self.batch.get("fields") or [{}] * len(self.batch["pixel_values"])
        values = [default if (value := record.get(name)) is None else value for record in records]
        if any(value is None for value in values):
            raise InputError(
                f'A loss reads the field "{name}", which a record lacks. Loading keeps such a column of a '
                f"table only with --extra_columns {name}."
            )
        return values

    def log(self, name: str, value: Tensor) -> None:
        """Logs it as `<loss>_<name>`. Compute it as the loss's own value, and in every call."""
        self.logged[name] = value.detach().float()

    def generator(self, purpose: str) -> torch.Generator:
        """A CPU generator that gives the same numbers in all of the step's micro-batches."""
        return torch.Generator().manual_seed(stable_key(self.step.seed, purpose))

    def _drawn(self, name: str) -> Tensor:
        """The rows of the texts that the step drew, on the host. Filler keeps all."""
        rows, place = self._ids[name], self._place
        return rows[self.step.text_rows[place.span]] if 0 < place.pairs < len(rows) else rows

    def _step_embeds(self, name: str) -> Tensor:
        """The step's table, with the gradient of this micro-batch's rows.

        Each micro-batch computes a whole-step loss in full, so its rows get their complete gradient and
        none has to cross processes. The objective then divides that loss by the number of micro-batches,
        which counts its value and its own parameters once; the scale here undoes that for the rows.
        """
        if torch.is_grad_enabled() and not self.for_whole_step:
            raise TypeError("Set `whole_step = True` on a loss that reads the step's embeddings.")
        if name not in self.step.embeddings:
            if len(self.step.places) > 1:
                raise TypeError("The step's embeddings exist only if some loss sets `whole_step = True`.")
            self.step.share(name, [self.pair_embeds[name]])
        table, span = self.step.embeddings[name], self._place.span
        if not torch.is_grad_enabled():
            return table
        mine = with_gradient_of(
            table[span], self.pair_embeds[name][: self._place.pairs], len(self.step.spans)
        )
        return torch.cat([table[: span.start], mine, table[span.stop :]])

    @contextmanager
    def _replayable(self, name: str) -> Iterator[None]:
        """Gives a feature the same dropout in every pass over this micro-batch, whatever ran before it."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type):
            torch.manual_seed(stable_key(self.step.seed, self._place.slot, name))
            yield

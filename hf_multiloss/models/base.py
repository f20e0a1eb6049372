"""What BLIP and the dual encoder share: losses, heads, and the record of both that a checkpoint keeps."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.private_names import require_names
from hf_multiloss.common.run_files import SPELLING
from hf_multiloss.data.records import without_images
from hf_multiloss.models.config import Contents
from hf_multiloss.models.layers.linear import Linear
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.models.pretrained import (
    NO_HUB_CODE,
    check_nothing_is_missing,
    hub_name,
    opening,
    read_beside,
    read_config,
)
from hf_multiloss.models.token_rows import resize_vocabulary
from hf_multiloss.objective.autograd import with_gradient_of
from hf_multiloss.objective.loss import EMBEDDING_PARTS, Loss
from hf_multiloss.objective.objective import MultiLossOutput, Objective
from hf_multiloss.objective.step import Place
from hf_multiloss.tasks import Task, task_called

PROJECTIONS = ("vision_proj", "text_proj")
HEADS = (*PROJECTIONS, "itm_head", "classifier")
PRIVATE_NAMES = (
    "_init_weights",
    "_keys_to_ignore_on_load_unexpected",
    "_supports_sdpa",
    "_tied_weights_keys",
)


class MultiLossModel(PreTrainedModel):
    """A part that the model neither loaded nor needed is `None`.

    Attributes:
        losses: The attached losses.
        new_parts: The parts that the losses need, and that the checkpoint did not have trained.
        unsolved_heads: The new heads that are still as they were drawn.
        head_reach: The share of new heads' gradient that reaches the towers.
        new_tokens: The number of tokens added since it was loaded.
    """

    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    if not hasattr(PreTrainedModel, "activation_checkpointing_enable"):  # its names in earlier transformers 5
        activation_checkpointing_enable: Any = PreTrainedModel.gradient_checkpointing_enable
        activation_checkpointing_disable = PreTrainedModel.gradient_checkpointing_disable
        is_activation_checkpointing = PreTrainedModel.is_gradient_checkpointing

    title: ClassVar[str]
    opening_advice: ClassVar[str]
    all_parts: ClassVar[tuple[str, ...]]

    vision_model: Any
    text_encoder: Any
    losses: Objective
    unsolved_heads: set[str]

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike, *args: Any, **options: Any) -> Self:  # type: ignore[override]
        """As in `transformers`, but in fp32 by default, and a missing weight is an error."""
        saved = read_config(name, options, cls.opening_advice)
        if (kind := saved.get("model_type")) != cls.config_class.model_type:  # type: ignore[union-attr]
            found = f'a "{kind}" model' if kind else "no model config"
            raise InputError(f'"{name}" holds {found}, not {cls.title}. {cls.opening_advice}')
        if "torch_dtype" not in options:
            options.setdefault("dtype", torch.float32)  # AdamW on fp16 weights gives NaN
        options = NO_HUB_CODE | options
        wants_report = options.pop("output_loading_info", False)
        load: Any = partial(super().from_pretrained, name, *args, output_loading_info=True)
        with opening("weights", name, cls.opening_advice):
            model, report = load(**options)
        if model._forget_extras_if_only_they_lack(report["missing_keys"]):
            model, report = load(**options | {"config": model.config})
        check_nothing_is_missing(name, report["missing_keys"])
        if "multiloss" not in saved:
            model._adopt_stock_checkpoint(str(name), saved)
        if model.contents.spelling is not None:
            model.contents.spelling = read_beside(name, SPELLING, options)
        model.origin = Path(name, options.get("subfolder") or "").resolve() if Path(name).is_dir() else None
        if hub_name(name):
            model.earlier_base_models = model.contents.base_models or []
            model.contents.base_models = [str(name)]
        return (model, report) if wants_report else model  # type: ignore[return-value]

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **options: Any) -> None:
        super().save_pretrained(save_directory, *args, **options)
        if self.contents.spelling:
            Path(save_directory, SPELLING).write_text(json.dumps(self.contents.spelling))

    @property
    def contents(self) -> Contents:
        return self.config.multiloss

    @property
    def task(self) -> Task:
        return self.contents.task

    @property
    def max_text_tokens(self) -> int:
        raise NotImplementedError

    @property
    def classes(self) -> list[str]:
        return self.contents.classes

    def is_trained(self, *parts: str) -> bool:
        """Whether the model has them, and not just to fill its stock class."""
        return all(
            getattr(self, part, None) is not None and part not in self.contents.untrained for part in parts
        )

    def set_losses(
        self,
        losses: Mapping[str, Loss],
        task: str | Task | None = None,
        records: Any = (),
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """Attaches the losses, and builds the parts that those with a positive weight need.

        `task` chooses the stock class that opens a saved BLIP. By default it stays as it is, except that a
        retriever with a language-modelling loss becomes a captioner. `records` go to each loss's `set_up`.
        `weights` take the place of the losses' own.
        """
        weights = weights or {}
        for name, loss in losses.items():
            if isinstance(loss, Loss) and weights.get(name, loss.weight) > 0:
                self._check_parts(name, loss.parts - {"vision_model"})
        self.losses.replace(losses, self._widths()[2], partial(without_images, records), weights)
        wanted = self._arrange_for(None if task is None else task_called(task))
        used = self._used_parts()
        missing = {part for part in used | wanted if getattr(self, part) is None}
        self._build(missing)
        untrained = missing | set(self.contents.untrained)
        if untrained & used:
            self.contents.forget_scores()
        self.new_parts |= untrained & used
        self.unsolved_heads = (self.unsolved_heads | untrained & set(HEADS)) & used
        self.contents.untrained = sorted(untrained - used)
        for part in [*missing, "losses"]:
            getattr(self, part).to(self.device).train(self.training)
        for part in missing:
            getattr(self, part).to(self.dtype)
        self._record_contents()

    def set_classes(self, names: Sequence[str]) -> None:
        """Names the classifier's outputs. A classifier for other classes is dropped."""
        if len(set(names)) != len(names) or len(names) < 2:
            raise InputError(
                f"The classes are {list(names)[:10]}. Classification needs two or more, all distinct."
            )
        if list(names) != self.classes:
            self.contents.classes = list(names)
            self.register_module("classifier", None)
            self._record_contents()

    def set_image_size(self, size: int, processor: Any) -> None:
        raise NotImplementedError

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> Any:
        """As in `transformers`: give it `len(tokenizer)`. New rows are drawn at random."""
        if new_num_tokens is not None:
            resize_vocabulary(self, new_num_tokens, pad_to_multiple_of)
        return self.get_input_embeddings()

    def new_parameters(self) -> list[nn.Parameter]:
        """Parameters that start from nothing: those of new heads and of the losses."""
        heads = [getattr(self, part) for part in HEADS if part in self.new_parts]
        return [parameter for module in [*heads, self.losses] for parameter in module.parameters()]

    def losses_on_new_heads(self) -> set[str]:
        return {name for name, loss in self.losses.active.items() if loss.parts & self.new_parts & set(HEADS)}

    def has_steering_loss(self) -> bool:
        """Whether a loss that needs no new head trains beside those that do."""
        return set() < self.losses_on_new_heads() < set(self.losses.active)

    def encoder_behind_new_heads(self) -> set[nn.Parameter]:
        """The text encoder's weights that only the losses on new heads reach."""
        on_new, active = self.losses_on_new_heads(), self.losses.active
        if not any("text_encoder" in active[name].parts for name in on_new):
            return set()
        others = self._with_helpers({part for name in active.keys() - on_new for part in active[name].parts})
        reached = {weight for part in others for weight in getattr(self, part).parameters()}
        return set(self.text_encoder.parameters()) - reached

    def idle_parameters(self) -> set[nn.Parameter]:
        """Those that no active loss reaches, such as the heads of a loss that is off."""
        modules = [getattr(self, part) for part in {"vision_model", "losses", *self._used_parts()}]
        return set(self.parameters()) - {one for module in modules for one in module.parameters()}

    def embedding_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: weight
            for part in sorted({"vision_model", *EMBEDDING_PARTS})
            for name, weight in getattr(self, part).named_parameters(part)
            if weight.requires_grad and ".crossattention." not in name
        }

    def adaptable_layers(self) -> list[str]:
        """The names of the layers that get a LoRA adapter by default, if their part may have any."""
        return [name for name, module in self.named_modules() if isinstance(module, nn.Linear)]

    def forward(
        self,
        pixel_values: Tensor,
        place: Place | None = None,
        image_states: Tensor | None = None,
        first_pass: bool = False,
        **batch: Tensor,
    ) -> MultiLossOutput:
        """The losses of an `ImageTextCollator` batch. The other arguments are the trainer's.

        Args:
            place: The batch's place in its optimizer step.
            image_states: The vision tower's output, if already known.
            first_pass: Return only the embeddings.
        """
        images = None if image_states is None else EncodedImages(image_states)
        return self.losses(self, {"pixel_values": pixel_values, **batch}, place, images, first_pass)

    def image_states(self, pixel_values: Tensor) -> Tensor:
        """(images, tokens, width). The first token stands for the image."""
        raise NotImplementedError

    def text_states(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """(texts, width)."""
        raise NotImplementedError

    def encode_images(self, pixel_values: Tensor) -> EncodedImages:
        return EncodedImages(self.image_states(pixel_values))

    def project_images(self, images: EncodedImages) -> Tensor:
        return self._head("vision_proj", images.states[:, 0])

    def project_texts(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self._head("text_proj", self.text_states(input_ids, mask))

    def class_logits(self, images: EncodedImages) -> Tensor:
        return self._head("classifier", self.class_states(images))

    def class_states(self, images: EncodedImages) -> Tensor:
        """Normalised, so that the head learns as fast on any backbone: ResNet-50's features are near 0.1."""
        features = images.states[:, 0]
        return F.layer_norm(features, features.shape[1:])

    def _head(self, name: str, states: Tensor) -> Tensor:
        if name in self.new_parts and self.head_reach != 1:
            states = with_gradient_of(states, states, self.head_reach)
        return getattr(self, name)(states)

    def _set_up_parts(self) -> None:
        """Ends a subclass's `__init__`: builds what the contents list."""
        require_names(PreTrainedModel, *PRIVATE_NAMES)
        for part in self.all_parts:
            if not hasattr(self, part):
                self.register_module(part, None)
        self._build({part for part in self.contents.parts if getattr(self, part) is None}, as_saved=True)
        self.losses = Objective(
            {
                name: torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
                for name, entry in self.contents.loss_state.items()
            }
        )
        self.new_parts: set[str] = set()
        self.unsolved_heads = set()
        self.head_reach = 1.0
        self.new_tokens = 0
        self.origin: Path | None = None  # the folder that it was opened from
        self.earlier_base_models: list[str] = []  # those of the Hub model that it was opened from
        self._record_contents()
        self.post_init()

    def _check_parts(self, loss: str, parts: Collection[str]) -> None:
        if unknown := sorted(set(parts) - set(self.all_parts)):
            raise InputError(
                f'The loss "{loss}" needs {unknown}, but {self.title} has only {self.all_parts}.'
            )
        if "classifier" in parts and not self.classes:
            raise InputError(
                f'The loss "{loss}" needs classes. Give the training records a "label", or call '
                "`model.set_classes(names)`."
            )

    def _arrange_for(self, task: Task | None) -> set[str]:
        """Gives the parts that the saved model must have, used or not."""
        return set()

    def _used_parts(self) -> set[str]:
        return self._with_helpers(self.losses.parts)

    def _with_helpers(self, parts: set[str]) -> set[str]:
        """And those that they cannot run without."""
        return parts

    def _widths(self) -> tuple[int, int, int]:
        """Of image states, text states and embeddings."""
        raise NotImplementedError

    def _build(self, parts: set[str], as_saved: bool = False) -> None:
        image, text, shared = self._widths()
        shapes = (image, shared), (text, shared), (text, 2), (image, len(self.classes))
        for part, shape in zip(HEADS, shapes, strict=True):
            if part in parts:
                setattr(self, part, self._fresh(Linear(*shape)))
        # Over thousands of features, random weights are noise that takes long to undo.
        if "classifier" in parts:
            nn.init.zeros_(self.get_parameter("classifier.weight"))

    def _fresh(self, module: Any) -> Any:
        return module.apply(self._init_weights)

    def _adopt_stock_checkpoint(self, name: str, saved: Mapping[str, Any]) -> None:
        """Gives it the defaults that its config has no place for."""

    def _forget_extras_if_only_they_lack(self, missing_weights: Collection[str]) -> bool:
        return False

    def _record_contents(self) -> None:
        """Notes what the model now holds, so that saving and loading reproduce it."""
        self.contents.parts = [part for part in self.all_parts if getattr(self, part) is not None]
        self.contents.loss_state = {
            name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
            for name, value in self.losses.state_dict().items()
        }

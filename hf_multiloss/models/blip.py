"""BLIP with all three objectives, loaded from and saved as stock checkpoints."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import BlipConfig, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.image_utils import SizeDict

from hf_multiloss.data.errors import InputError
from hf_multiloss.models.config import CAPTIONER, LAYOUTS, MultiLossConfig
from hf_multiloss.models.linear import Linear
from hf_multiloss.models.opening import check_is_blip, check_nothing_is_missing, opening
from hf_multiloss.models.search import CaptionSearch
from hf_multiloss.models.sharing import aliases, fill_in_aliases
from hf_multiloss.models.text import EncodedImages, TextDecoder, TextTower, VocabularyHead
from hf_multiloss.models.vision import VisionEmbeddings, VisionTower
from hf_multiloss.objective.gradients import with_gradient_of
from hf_multiloss.objective.loss import Loss
from hf_multiloss.objective.objective import MultiLossOutput, Objective
from hf_multiloss.objective.step import Place

PARTS = ("text_decoder", "text_encoder", "vision_proj", "text_proj", "itm_head")


class MultiLossBlip(PreTrainedModel, GenerationMixin):
    """Opens all three stock BLIP layouts. A part that it neither loaded nor needed is `None`.

    Attributes:
        losses: The attached losses.
        new_parts: The parts that `set_losses` had to build, because the checkpoint lacked them.
    """

    config_class = MultiLossConfig
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _keys_to_ignore_on_load_unexpected = [r"\.position_ids$"]  # noqa: RUF012

    if not hasattr(PreTrainedModel, "activation_checkpointing_enable"):  # its names in earlier transformers 5
        activation_checkpointing_enable: Any = PreTrainedModel.gradient_checkpointing_enable
        activation_checkpointing_disable = PreTrainedModel.gradient_checkpointing_disable
        is_activation_checkpointing = PreTrainedModel.is_gradient_checkpointing

    text_decoder: TextDecoder
    text_encoder: TextTower
    vision_proj: Linear
    text_proj: Linear
    itm_head: Linear

    def __init__(self, config: BlipConfig) -> None:
        if not isinstance(config, MultiLossConfig):
            config = MultiLossConfig(**config.to_dict())
        super().__init__(config)
        self.vision_model = VisionTower(self.config.vision_config)
        for part in PARTS:
            self.register_module(part, None)
        self._build(set(config.multiloss["parts"]), share_text=config.multiloss["shared_text"])
        self.losses = Objective(
            {
                name: torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
                for name, entry in config.multiloss["loss_state"].items()
            }
        )
        self.new_parts: set[str] = set()
        self._record_contents()
        self.register_load_state_dict_pre_hook(fill_in_aliases)
        self.post_init()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike, *args: Any, **options: Any) -> Self:  # type: ignore[override]
        """As in `transformers`, but in fp32 by default, and a missing weight is an error."""
        check_is_blip(name, options)
        if "torch_dtype" not in options:
            options.setdefault("dtype", torch.float32)  # AdamW on fp16 weights gives NaN
        wants_report = options.pop("output_loading_info", False)
        load: Any = partial(super().from_pretrained, name, *args, output_loading_info=True)
        with opening("weights", name):
            model, report = load(**options)
        if model.config.forget_extras_if_only_they_lack(report["missing_keys"]):
            model, report = load(**options | {"config": model.config})
        check_nothing_is_missing(name, report["missing_keys"])
        return (model, report) if wants_report else model  # type: ignore[return-value]

    def set_losses(self, losses: Mapping[str, Loss]) -> None:
        """Attaches the losses, and builds the parts that those with a positive weight need."""
        self.losses.replace(losses)
        if unknown := self.losses.parts - {"vision_model", *PARTS}:
            raise InputError(f"A loss needs {sorted(unknown)}, but BLIP has only {list(PARTS)}.")
        missing = {part for part in self.losses.parts if getattr(self, part) is None}
        self._build(missing, share_text=True)
        self.new_parts |= missing
        for part in [*missing, "losses"]:
            getattr(self, part).to(self.device).train(self.training)
        for part in missing:
            getattr(self, part).to(self.dtype)
        if "text_decoder" in self.losses.parts:
            self.config.multiloss["layout"] = CAPTIONER
        self._record_contents()

    def new_parameters(self) -> list[nn.Parameter]:
        """Parameters that start from nothing: those of new heads and of the losses.

        A new text tower is not among them, since it starts from the trained one.
        """
        heads = [getattr(self, part) for part in sorted(self.new_parts - {"text_encoder", "text_decoder"})]
        if "text_decoder" in self.new_parts:
            heads.append(self.text_decoder.cls["predictions"].transform)
        return [parameter for module in [*heads, self.losses] for parameter in module.parameters()]

    def idle_parameters(self) -> set[nn.Parameter]:
        """Those that no active loss reaches, such as the heads of a loss that is off."""
        parts = self.losses.parts
        modules = [getattr(self, part) for part in {"vision_model", "losses", *parts}]
        used = {parameter for module in modules for parameter in module.parameters()}
        if "text_encoder" in parts and not parts & {"itm_head", "text_decoder"}:
            used -= {one for layer in self.text_encoder.layers for one in layer.crossattention.parameters()}
        return set(self.parameters()) - used

    def set_image_size(self, size: int, processor: Any) -> None:
        """Interpolates the position table for square images of this side, and tells the processor."""
        vision = self.config.vision_config
        if size <= 0 or size % vision.patch_size:
            raise InputError(f"The image size is {size}. Give a multiple of {vision.patch_size}.")
        embeddings, side = self.vision_model.embeddings, size // vision.patch_size
        embeddings.position_embedding.data = embeddings.positions(side, side).detach().contiguous()
        vision.image_size = size
        processor.image_processor.size = SizeDict(height=size, width=size)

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

    @torch.no_grad()
    def generate(
        self,
        pixel_values: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        interpolate_pos_encoding: bool = True,
        **options: Any,
    ) -> Any:
        """Token ids as the stock captioner gives them, but starting from the saved generation settings.

        `input_ids` is a prompt as the processor gives it, `[CLS] prompt [SEP]`: one for all images, or one
        each of equal length. Positions are always interpolated.
        """
        if self.text_decoder is None:
            raise InputError("This checkpoint has no text decoder, so it cannot write captions.")
        if attention_mask is not None and not attention_mask.all():
            raise InputError("The prompts differ in length. Generate for each length separately.")
        states = self.vision_model(pixel_values) if image_states is None else image_states
        text = self.config.text_config
        start = torch.full((len(states), 1), text.bos_token_id, device=states.device)
        if input_ids is not None:
            start = torch.cat([start, input_ids[:, 1:-1].to(start.device).expand(len(start), -1)], 1)
        search = CaptionSearch(text, self.text_decoder, EncodedImages(states), self.generation_config)
        # Text ends at [SEP], whatever the config calls `eos_token_id`.
        special = {"eos_token_id": text.sep_token_id, "pad_token_id": text.pad_token_id}
        return search.generate(start, attention_mask=torch.ones_like(start), **(special | options))

    def encode_images(self, pixel_values: Tensor) -> EncodedImages:
        return EncodedImages(self.vision_model(pixel_values))

    def project_images(self, images: EncodedImages, reach: float = 1.0) -> Tensor:
        return self._head("vision_proj", images.states[:, 0], reach)

    def project_texts(self, input_ids: Tensor, mask: Tensor, reach: float = 1.0) -> Tensor:
        return self._head("text_proj", self.text_encoder(input_ids, mask), reach)

    def match_logits(
        self,
        images: EncodedImages,
        input_ids: Tensor,
        mask: Tensor,
        image_of_text: Tensor,
        reach: float = 1.0,
        chunks: int = 1,
    ) -> Tensor:
        seen = images.seen_by(self.text_encoder)
        input_ids = _starting_with(self.config.text_config.bos_token_id + 1, input_ids)  # [ENC] follows [DEC]
        encode = (
            self.text_encoder if chunks == 1 else partial(checkpoint, self.text_encoder, use_reentrant=False)
        )
        pieces = zip(*(rows.tensor_split(chunks) for rows in (input_ids, mask, image_of_text)), strict=True)
        states = torch.cat([encode(ids, real, seen, image_rows) for ids, real, image_rows in pieces])
        return self._head("itm_head", states, reach)

    def token_logits(
        self,
        images: EncodedImages,
        input_ids: Tensor,
        mask: Tensor,
        image_of_text: Tensor,
        prompt_ids: Tensor,
    ) -> Tensor:
        prompt = prompt_ids.expand(len(input_ids), -1)
        fed = torch.cat([input_ids[:, :1], prompt, input_ids[:, 1:-1]], 1)
        # A token is fed only if a target follows it, so [SEP] never is.
        fed_mask = torch.cat([torch.ones_like(prompt, dtype=torch.bool), mask[:, 1:]], 1)
        fed = _starting_with(self.config.text_config.bos_token_id, fed)
        seen = images.seen_by(self.text_decoder.bert)
        return self.text_decoder(fed, fed_mask, seen, image_of_text, skip=len(prompt_ids))

    def get_input_embeddings(self) -> nn.Embedding:
        tower = self.text_encoder if self.text_decoder is None else self.text_decoder.bert
        return tower.embeddings.word_embeddings

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        return dict(self._tied_weights_keys)

    def _head(self, name: str, states: Tensor, reach: float) -> Tensor:
        if name in self.new_parts and reach != 1:
            states = with_gradient_of(states, states, reach)
        return getattr(self, name)(states)

    def _build(self, parts: set[str], share_text: bool) -> None:
        text, shared_width = self.config.text_config, self.config.image_text_hidden_size
        if "text_decoder" in parts:
            tower, head = self._text_tower(self.text_encoder, share_text), self._fresh(VocabularyHead(text))
            self.text_decoder = TextDecoder(tower, head, self.config.tie_word_embeddings)
        if "text_encoder" in parts:
            self.text_encoder = self._text_tower(getattr(self.text_decoder, "bert", None), share_text)
        head_shapes = {
            "vision_proj": (self.config.vision_config.hidden_size, shared_width),
            "text_proj": (text.hidden_size, shared_width),
            "itm_head": (text.hidden_size, 2),
        }
        for part, shape in head_shapes.items():
            if part in parts:
                setattr(self, part, self._fresh(Linear(*shape)))

    def _text_tower(self, other: TextTower | None, share: bool) -> TextTower:
        if other is None or not share:
            return TextTower(self.config.text_config)
        self.config.multiloss["shared_text"] = True
        return other.sibling()

    def _fresh(self, module: Any) -> Any:
        return module.apply(self._init_weights)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # The top-level range throughout: the vision config's 1e-10 is useless for training from scratch.
        super()._init_weights(module)
        if isinstance(module, VisionEmbeddings):
            init.normal_(module.class_embedding, std=self.config.initializer_range)
            init.normal_(module.position_embedding, std=self.config.initializer_range)

    def _record_contents(self) -> None:
        """Notes what the model now holds, so that saving and loading reproduce it."""
        record = self.config.multiloss
        record["parts"] = [part for part in PARTS if getattr(self, part) is not None]
        record["loss_state"] = {
            name: {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
            for name, value in self.losses.state_dict().items()
        }
        self._tied_weights_keys = aliases(self, owner=LAYOUTS[record["layout"]][0])
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys()


def _starting_with(token: int, input_ids: Tensor) -> Tensor:
    return torch.cat([torch.full_like(input_ids[:, :1], token), input_ids[:, 1:]], 1)

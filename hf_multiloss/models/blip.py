"""BLIP with all three objectives, loaded from and saved as stock checkpoints."""

import copy
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import BlipConfig, GenerationMixin
from transformers import initialization as init
from transformers.image_utils import SizeDict

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.transfers import upload
from hf_multiloss.models.base import HEADS, MultiLossModel
from hf_multiloss.models.config import CAPTION_PROMPT, MultiLossConfig
from hf_multiloss.models.layers.search import TextSearch
from hf_multiloss.models.layers.text import EncodedImages, TextDecoder, TextTower, VocabularyHead
from hf_multiloss.models.layers.text_layer import Seen
from hf_multiloss.models.layers.vision import VisionEmbeddings, VisionTower
from hf_multiloss.models.pretrained import ADVICE
from hf_multiloss.objective.autograd import reshape_in_place
from hf_multiloss.tasks import CAPTION, RETRIEVAL, Task

SALESFORCE_CAPTIONERS = ("salesforce/blip-image-captioning-base", "salesforce/blip-image-captioning-large")


class MultiLossBlip(MultiLossModel, GenerationMixin):
    """Opens the checkpoints of all three stock BLIP classes."""

    config_class = MultiLossConfig
    _keys_to_ignore_on_load_unexpected = [r"\.position_ids$"]  # noqa: RUF012

    title = "BLIP"
    opening_advice = ADVICE
    all_parts = ("text_decoder", "text_encoder", *HEADS)

    text_decoder: TextDecoder
    text_encoder: TextTower

    def __init__(self, config: BlipConfig) -> None:
        if not isinstance(config, MultiLossConfig):
            config = MultiLossConfig(**config.to_dict())
        super().__init__(config)
        self.vision_model = VisionTower(self.config.vision_config)
        self._set_up_parts()

    @property
    def max_text_tokens(self) -> int:
        return self.config.text_config.max_position_embeddings

    def new_parameters(self) -> list[nn.Parameter]:
        """A new text tower is not among them, since it starts from the trained one."""
        if "text_decoder" not in self.new_parts:
            return super().new_parameters()
        head = self.text_decoder.get_submodule("cls.predictions.transform")
        return [*head.parameters(), *super().new_parameters()]

    def idle_parameters(self) -> set[nn.Parameter]:
        parts, idle = self._used_parts(), super().idle_parameters()
        looks_at_images = "itm_head" in parts or (
            "text_decoder" in parts and (self.task.answers or self.contents.shared_text)
        )
        if "text_encoder" in parts and not looks_at_images:
            idle |= {one for layer in self.text_encoder.layers for one in layer.crossattention.parameters()}
        return idle

    def set_image_size(self, size: int, processor: Any) -> None:
        """Interpolates the position table for square images of this side, and tells the processor."""
        vision = self.config.vision_config
        if size <= 0 or size % vision.patch_size:
            raise InputError(f"The image size is {size}. Give a multiple of {vision.patch_size}.")
        embeddings, side = self.vision_model.embeddings, size // vision.patch_size
        reshape_in_place(embeddings.position_embedding, embeddings.positions(side, side).detach())
        vision.image_size = size
        processor.image_processor.size = SizeDict(height=size, width=size)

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
        """Token ids as the stock class gives them, but starting from the saved generation settings.

        For a captioner, `input_ids` is a prompt as the processor gives it, `[CLS] prompt [SEP]`: one for all
        images, or one each of equal length. For VQA it is a question for each image, padded on the right.
        Positions are always interpolated.
        """
        if self.text_decoder is None:
            raise InputError("This checkpoint has no text decoder, so it cannot write captions.")
        images = self.encode_images(pixel_values) if image_states is None else EncodedImages(image_states)  # type: ignore[arg-type]
        rows = torch.arange(len(images.states))
        if self.task.answers:
            if input_ids is None or len(input_ids) != len(rows):
                raise InputError("This model answers questions. Give `input_ids` with one for each image.")
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            seen = images.seen_by(self.text_encoder)
            return self.search(self._read(seen, input_ids, mask.bool(), rows), len(rows), **options)
        if attention_mask is not None and not attention_mask.all():
            raise InputError("The prompts differ in length. Generate for each length separately.")
        prompt = None if input_ids is None else input_ids[:, 1:-1]
        return self.search(images.seen_by(self.text_decoder.bert), len(rows), prompt, **options)

    def search(self, seen: list[Seen], count: int, prompt: Tensor | None = None, **options: Any) -> Any:
        """Generates a text for each of the `count` images or questions that the decoder sees."""
        text = self.config.text_config
        start = torch.full((count, 1), text.bos_token_id, device=self.device)
        if prompt is not None:
            start = torch.cat([start, prompt.to(self.device).expand(count, -1)], 1)
        search = TextSearch(text, self.text_decoder, seen, self.generation_config)
        # Text ends at [SEP], whatever the config calls `eos_token_id`.
        special = {"eos_token_id": text.sep_token_id, "pad_token_id": text.pad_token_id}
        return search.generate(start, attention_mask=torch.ones_like(start), **(special | options))

    def image_states(self, pixel_values: Tensor) -> Tensor:
        return self.vision_model(pixel_values)

    def text_states(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self.text_encoder(input_ids, mask)

    def match_logits(
        self, images: EncodedImages, input_ids: Tensor, mask: Tensor, image_of_text: Tensor, chunks: int = 1
    ) -> Tensor:
        return self._head("itm_head", self.match_states(images, input_ids, mask, image_of_text, chunks))

    def match_states(
        self, images: EncodedImages, input_ids: Tensor, mask: Tensor, image_of_text: Tensor, chunks: int = 1
    ) -> Tensor:
        """(texts, width): the state of each text's `[ENC]`, once it has looked at its image."""
        seen = images.seen_by(self.text_encoder)
        encode = (
            self.text_encoder if chunks == 1 else partial(checkpoint, self.text_encoder, use_reentrant=False)
        )
        inputs = self._for_encoder(input_ids), mask, image_of_text
        pieces = zip(*(rows.tensor_split(chunks) for rows in inputs), strict=True)
        return torch.cat([encode(ids, real, seen, image_rows) for ids, real, image_rows in pieces])

    def read_questions(
        self, images: EncodedImages, input_ids: Tensor, mask: Tensor, image_of_text: Tensor
    ) -> list[Seen]:
        """What the decoder sees of each question, once that has looked at its image."""
        return self._read(
            images.seen_by(self.text_encoder), self._for_encoder(input_ids), mask, image_of_text
        )

    def token_logits(self, images: EncodedImages, batch: Mapping[str, Tensor]) -> Tensor:
        if "answer_ids" not in batch:
            texts = batch["input_ids"], batch["attention_mask"].bool(), batch["image_of_text"]
            return self.decode(images.seen_by(self.text_decoder.bert), *texts, batch["prompt_ids"])
        if not self.task.answers:
            raise InputError('The batch has questions. Call `model.set_losses(losses, task="vqa")` first.')
        questions = batch["question_ids"], batch["question_mask"].bool(), batch["image_of_text"]
        answers = batch["answer_ids"], batch["answer_mask"].bool(), batch["question_of_answer"]
        return self.decode(self.read_questions(images, *questions), *answers)

    def decode(
        self,
        seen: list[Seen],
        input_ids: Tensor,
        mask: Tensor,
        rows: Tensor,
        prompt_ids: Tensor | None = None,
    ) -> Tensor:
        """(targets, vocabulary), for each real token but the first. Text i sees entry `rows[i]`."""
        prompt = input_ids[:, :0] if prompt_ids is None else prompt_ids.expand(len(input_ids), -1)
        start = torch.full_like(input_ids[:, :1], self.config.text_config.bos_token_id)
        # A token is fed only if a target follows it, so [SEP] never is.
        fed_mask = torch.cat([torch.ones_like(prompt, dtype=torch.bool), mask[:, 1:]], 1)
        fed = torch.cat([start, prompt, input_ids[:, 1:-1]], 1)
        return self.text_decoder(fed, fed_mask, seen, rows, skip=prompt.shape[1])

    def log_likelihoods(
        self,
        seen: list[Seen],
        input_ids: Tensor,
        mask: Tensor,
        rows: Tensor,
        prompt_ids: Tensor | None = None,
    ) -> Tensor:
        """(texts,) in fp32 on the host, of each whole text. The arguments are those of `decode`."""
        logits, is_target = self.decode(seen, input_ids, mask, rows, prompt_ids), mask[:, 1:]
        losses, targets = torch.zeros(is_target.shape), upload(input_ids[:, 1:][is_target], logits.device)
        losses[is_target.cpu()] = F.cross_entropy(logits.float(), targets, reduction="none").cpu()
        return -losses.sum(1)

    def get_input_embeddings(self) -> nn.Embedding:
        tower = self.text_encoder if self.text_decoder is None else self.text_decoder.bert
        return tower.embeddings.word_embeddings

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        return dict(self._tied_weights_keys)

    def _read(self, images: list[Seen], input_ids: Tensor, mask: Tensor, rows: Tensor) -> list[Seen]:
        states = self.text_encoder(input_ids, mask, images, rows, all_tokens=True)
        return self.text_decoder.look_at_texts(states, mask)

    def _for_encoder(self, input_ids: Tensor) -> Tensor:
        start = self.config.text_config.bos_token_id + 1  # [ENC] follows [DEC]
        return torch.cat([torch.full_like(input_ids[:, :1], start), input_ids[:, 1:]], 1)

    def _arrange_for(self, task: Task | None) -> set[str]:
        contents, trains_decoder = self.contents, "text_decoder" in self.losses.parts
        if task is None:
            task = CAPTION if trains_decoder and not self.task.writes else self.task
        elif task.stock_class is None:
            task = RETRIEVAL
        image_width, text_width, _ = self._widths()
        if task.answers and image_width != text_width:
            raise InputError(
                f"This checkpoint's decoder looks at states of width {image_width}, but questions have "
                f"{text_width}, so it cannot answer them. Start from Salesforce/blip-vqa-base."
            )
        if task.answers and contents.shared_text:
            self.text_encoder, contents.shared_text = copy.deepcopy(self.text_encoder), False
        if task.answers != self.task.answers and self.text_decoder is not None and not trains_decoder:
            # It has learned to look at questions and not at images, or the other way round.
            contents.untrained = [*contents.untrained, "text_decoder"]
        if task != self.task:
            contents.task = task
            self.generation_config.max_new_tokens = None  # it was fitted to the other task's texts
        contents.also_captions = (trains_decoder and not task.writes) or None
        return set(task.stock_parts)

    def _with_helpers(self, parts: set[str]) -> set[str]:
        return parts | {"text_encoder"} if self.task.answers and "text_decoder" in parts else parts

    def _widths(self) -> tuple[int, int, int]:
        config = self.config
        return config.vision_config.hidden_size, config.text_config.hidden_size, config.image_text_hidden_size

    def _build(self, parts: set[str], as_saved: bool = False) -> None:
        if "text_decoder" in parts:
            tower = self._text_tower(self.text_encoder, as_saved)
            head = self._fresh(VocabularyHead(self.config.text_config))
            self.text_decoder = TextDecoder(tower, head, self.config.tie_word_embeddings)
        if "text_encoder" in parts:
            self.text_encoder = self._text_tower(getattr(self.text_decoder, "bert", None), as_saved)
        super()._build(parts)

    def _text_tower(self, other: TextTower | None, as_saved: bool) -> TextTower:
        if other is None or (as_saved and not self.contents.shared_text):
            return TextTower(self.config.text_config)
        # For VQA one tower looks at images and the other at questions, so they share nothing.
        self.contents.shared_text = not self.task.answers
        return other.sibling() if self.contents.shared_text else copy.deepcopy(other)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # The top-level range throughout: the vision config's 1e-10 is useless for training from scratch.
        super()._init_weights(module)
        if isinstance(module, VisionEmbeddings):
            init.normal_(module.class_embedding, std=self.config.initializer_range)
            init.normal_(module.position_embedding, std=self.config.initializer_range)

    def _adopt_stock_checkpoint(self, name: str, saved: Mapping[str, Any]) -> None:
        text, search = saved.get("text_config") or {}, self.generation_config
        # Old releases of `transformers` wrote every default into the config, so that one beam is no choice.
        if search.num_beams == 1 and (
            text.get("num_beams") == 1 or search.to_dict().get("_from_model_config")
        ):
            search.num_beams = None
        # A downloaded copy has no name, but its config still has the version that converted it.
        is_original = (
            name.lower() in SALESFORCE_CAPTIONERS or text.get("transformers_version") == "4.26.0.dev0"
        )
        if self.task.captions and is_original:
            self.contents.prompt = CAPTION_PROMPT

    def _forget_extras_if_only_they_lack(self, missing_weights: Collection[str]) -> bool:
        return self.config.forget_extras_if_only_they_lack(missing_weights)

    def _record_contents(self) -> None:
        super()._record_contents()
        self._tied_weights_keys = _aliases(self, owner=self.task.stock_parts[0])
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys()


def fit_image_size(model: Any, processor: Any, must: bool = False) -> None:
    """Gives BLIP the size that its processor has. Ours would run at any, but stock code runs wrongly."""
    if not isinstance(model, MultiLossBlip):
        return
    images, patch = processor.image_processor, model.config.vision_config.patch_size
    height, width = (dict(images.size).get(side) for side in ("height", "width"))
    if images.do_resize and height and height == width and height % patch == 0:
        if height != model.config.vision_config.image_size:  # the table may be sharded or hooked by now
            model.set_image_size(height, processor)
    elif must:
        raise InputError(
            f"Stock BLIP needs square images whose side is a multiple of {patch}, but the processor gives "
            f"{dict(images.size) if images.do_resize else 'any size'}. Call "
            "model.set_image_size(side, processor)."
        )


def _aliases(model: nn.Module, owner: str) -> dict[str, str]:
    """Maps each further name of a shared weight to the one it is saved under, which is `owner`'s if any."""
    names = sorted(
        model.named_parameters(remove_duplicate=False), key=lambda item: not item[0].startswith(owner)
    )
    saved_as: dict[int, str] = {}
    for name, parameter in names:
        saved_as.setdefault(id(parameter), name)
    return {name: saved_as[id(parameter)] for name, parameter in names if saved_as[id(parameter)] != name}

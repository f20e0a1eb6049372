"""Any image backbone and any text backbone, projected into one space."""

from collections.abc import Collection
from typing import Any, Self

from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.image_utils import SizeDict

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.private_names import require_names
from hf_multiloss.models.backbones import (
    DEFAULT_TEXT,
    DEFAULT_VISION,
    Backbone,
    backbone_processor,
    description_of,
    measure_widths,
    open_backbone,
    pooled_images,
    pooled_texts,
    rebuild,
)
from hf_multiloss.models.base import PROJECTIONS, MultiLossModel
from hf_multiloss.models.config import Contents
from hf_multiloss.models.pretrained import hub_name
from hf_multiloss.tasks import DUAL_ENCODER

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NO_FUSION = (
    "A dual encoder has no ITM or LM loss: its text tower never looks at the image, and it has no decoder. "
    "Use the contrastive and classification losses, or a BLIP model."
)


class DualEncoderConfig(PreTrainedConfig):
    """The two backbones' configs, classes and output widths, and a `multiloss` entry like BLIP's."""

    model_type = "multiloss_dual_encoder"
    sub_configs = {"vision_config": AutoConfig, "text_config": AutoConfig}  # noqa: RUF012

    vision_config: Any = None
    text_config: Any = None
    backbones: Any = None
    vision_width: int = 0
    text_width: int = 0
    projection_dim: int = 256
    use_vision_pooler: bool = True
    initializer_range: float = 0.02

    def __post_init__(self, **options: Any) -> None:
        self.multiloss = Contents(DUAL_ENCODER).updated(options.pop("multiloss", None))
        for name in self.sub_configs:
            if isinstance(entries := getattr(self, name), dict):
                setattr(self, name, AutoConfig.for_model(**entries))
        super().__post_init__(**options)

    def to_dict(self) -> dict[str, Any]:
        entries = super().to_dict()
        return entries | {"multiloss": entries["multiloss"].to_entry()}


# So that `AutoProcessor` and `AutoTokenizer` can read the config beside their files.
AutoConfig.register(DualEncoderConfig.model_type, DualEncoderConfig, exist_ok=True)


class DualEncoder(MultiLossModel):
    """Make one with `from_backbones`, and open a saved one with `from_pretrained`.

    Attributes:
        freeze_batch_norm: Keep the statistics of batch-norm layers as they are, also in training. Otherwise
            they depend on the micro-batch, and so the result on the set-up.
    """

    config_class = DualEncoderConfig

    title = "a dual encoder"
    opening_advice = (
        "Give a saved dual encoder, or name two backbones with --vision_model_name_or_path and "
        "--text_model_name_or_path (in Python, DualEncoder.from_backbones)."
    )
    all_parts = ("text_encoder", *PROJECTIONS, "classifier")

    gradient_checkpointing = False  # so that the switch works where a backbone has none, as ResNet
    freeze_batch_norm = True

    def __init__(self, config: DualEncoderConfig, vision: Any = None, text: Any = None) -> None:
        super().__init__(config)
        self.vision_model = vision or rebuild(config.vision_config, config.backbones["vision"])
        self.text_encoder = text or rebuild(config.text_config, config.backbones["text"])
        config.vision_config, config.text_config = self.vision_model.config, self.text_encoder.config
        self._set_up_parts()
        self.train()

    @classmethod
    def from_backbones(
        cls,
        vision: Backbone = DEFAULT_VISION,
        text: Backbone = DEFAULT_TEXT,
        projection_dim: int = 256,
        keep_dropout: bool = False,
    ) -> Self:
        """Each backbone is a folder or Hub name, or a model, which is used as it is, with any pooler."""
        vision_model, use_pooler = open_backbone(vision, "vision", keep_dropout)
        text_model, _ = open_backbone(text, "text", keep_dropout)
        vision_width, text_width = measure_widths(vision_model, text_model, use_pooler)
        for backbone in (vision_model, text_model):
            backbone.config.name_or_path = ""  # a local path must not travel with the model
            for module in backbone.modules():
                module._is_hf_initialized = True  # or `post_init` could draw its weights anew
        config = DualEncoderConfig(
            # Copies, since a new config resets the attention kernel of those that it is given.
            vision_config=vision_model.config.to_dict(),
            text_config=text_model.config.to_dict(),
            backbones={"vision": description_of(vision_model), "text": description_of(text_model)},
            vision_width=vision_width,
            text_width=text_width,
            projection_dim=projection_dim,
            use_vision_pooler=use_pooler,
        )
        contents = config.multiloss
        contents.parts, contents.untrained = list(PROJECTIONS), list(PROJECTIONS)
        contents.base_models = [name for source in (vision, text) if (name := hub_name(source))] or None
        model = cls(config, vision_model, text_model)
        require_names(model.vision_proj, "_is_hf_initialized")  # `post_init` marks what it has drawn
        return model

    @staticmethod
    def processor_for(vision: Any = DEFAULT_VISION, text: Any = DEFAULT_TEXT) -> Any:
        """The image backbone's own size and normalisation, with the text backbone's tokenizer."""
        return backbone_processor(vision, text)

    @property
    def max_text_tokens(self) -> int:
        text = self.config.text_config
        # RoBERTa and its kin number their positions from after the padding id.
        offset = getattr(getattr(self.text_encoder, "embeddings", None), "padding_idx", None)
        return getattr(text, "max_position_embeddings", 2**16) - (0 if offset is None else offset + 1)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self.freeze_batch_norm and isinstance(module, BATCH_NORMS):
                module.eval()
        return self

    def set_image_size(self, size: int, processor: Any) -> None:
        """Scales the processor's sizes. A transformer backbone interpolates its positions as it runs."""
        images = processor.image_processor
        crops = getattr(images, "do_center_crop", False)
        now = max(dict(images.crop_size if crops else images.size).values())
        if size < (least := getattr(self.config.vision_config, "patch_size", 1)):
            raise InputError(f"The image size is {size}. Give at least {least}.")
        measure_widths(self.vision_model, self.text_encoder, self.config.use_vision_pooler, size)  # or refuse
        for name in ("size", "crop_size") if crops else ("size",):
            sides = dict(getattr(images, name))
            setattr(images, name, SizeDict(**{key: round(side * size / now) for key, side in sides.items()}))

    def idle_parameters(self) -> set[nn.Parameter]:
        unread = [self.text_encoder, *[self.vision_model] * (not self.config.use_vision_pooler)]
        poolers = [pooler for tower in unread if isinstance(pooler := getattr(tower, "pooler", 0), nn.Module)]
        masks = {weight for name, weight in self.named_parameters() if name.endswith("mask_token")}
        return super().idle_parameters() | masks | {one for pooler in poolers for one in pooler.parameters()}

    def adaptable_layers(self) -> list[str]:
        """Also convolutions, or a ResNet would have none. `peft` cannot merge into grouped ones."""
        plain = [name for name, one in self.named_modules() if isinstance(one, nn.Conv2d) and one.groups == 1]
        return [name for name in [*super().adaptable_layers(), *plain] if ".pooler." not in name]

    def image_states(self, pixel_values: Tensor) -> Tensor:
        return pooled_images(self.vision_model, pixel_values, self.config.use_vision_pooler)[:, None]

    def text_states(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        return pooled_texts(self.text_encoder, input_ids, mask)

    def get_input_embeddings(self) -> nn.Module:
        return self.text_encoder.get_input_embeddings()

    def _check_parts(self, loss: str, parts: Collection[str]) -> None:
        if "itm_head" in parts or "text_decoder" in parts:
            raise InputError(NO_FUSION)
        super()._check_parts(loss, parts)

    def _widths(self) -> tuple[int, int, int]:
        return self.config.vision_width, self.config.text_width, self.config.projection_dim

"""A stock BLIP config, plus a record of what the stock layout has no place for."""

from collections.abc import Collection
from typing import Any

from transformers import BlipConfig

from hf_multiloss.common.errors import InputError

CAPTIONER = "BlipForConditionalGeneration"
RETRIEVER = "BlipForImageTextRetrieval"
ANSWERER = "BlipForQuestionAnswering"

# The children, besides the vision tower, that each stock class has.
LAYOUTS = {
    CAPTIONER: ["text_decoder"],
    RETRIEVER: ["text_encoder", "vision_proj", "text_proj", "itm_head"],
    ANSWERER: ["text_encoder", "text_decoder"],
}
LAYOUT_OF_TASK = {"caption": CAPTIONER, "retrieval": RETRIEVER, "vqa": ANSWERER}
FORMAT_VERSION = 1


class MultiLossConfig(BlipConfig):
    """
    Its `multiloss` entry holds:

    - `layout`: the stock class that opens the checkpoint; written as `architectures`
    - `parts`: the children that it holds besides the vision tower
    - `untrained`: those of them that only fill the layout, since no loss has used them
    - `classes`: the names of the classifier's outputs
    - `shared_text`: whether encoder and decoder share all but self-attention
    - `loss_state`: shape and type of each tensor that belongs to a loss
    - `base_models`: the Hub names of what it was fine-tuned from, if any
    - `prompt`: the text that every caption was trained to follow
    """

    def __post_init__(self, **options: Any) -> None:
        saved = options.pop("multiloss", None) or {}
        super().__post_init__(**options)
        for tower in (self.text_config, self.vision_config):
            tower.name_or_path = ""  # type: ignore[union-attr]  # older files hold their author's local path
        layout = (self.architectures or [CAPTIONER])[0]
        if layout not in LAYOUTS:
            raise InputError(f"The checkpoint is a {layout}. Use a {', a '.join(LAYOUTS)} checkpoint.")
        self.multiloss = read_record(_no_extras(layout) | saved) | {"layout": layout}

    def forget_extras_if_only_they_lack(self, missing_weights: Collection[str]) -> bool:
        """A stock class that saves one of our checkpoints again keeps this record, but drops the extras."""
        layout = self.multiloss["layout"]
        stock_parts = ("vision_model", *LAYOUTS[layout])
        only_extras = bool(missing_weights) and not any(
            name.startswith(stock_parts) for name in missing_weights
        )
        if only_extras:
            self.multiloss |= _no_extras(layout)
        return only_extras

    def to_dict(self) -> dict[str, Any]:
        # `save_pretrained` would write our class's name, which stock code cannot look up.
        entries = super().to_dict()
        return entries | {"architectures": [entries["multiloss"].pop("layout")]}


def read_record(saved: dict[str, Any]) -> dict[str, Any]:
    """The `multiloss` entry of any of our configs."""
    if saved.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError("The checkpoint was saved by a later release. Upgrade hf_multiloss.")
    empty = {"parts": [], "untrained": [], "classes": [], "loss_state": {}, "prompt": ""}
    return empty | saved | {"format": FORMAT_VERSION}


def _no_extras(layout: str) -> dict[str, Any]:
    return {"parts": LAYOUTS[layout], "shared_text": False, "loss_state": {}, "classes": []}

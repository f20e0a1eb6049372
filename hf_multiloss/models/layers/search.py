"""Presents the decoder to `GenerationMixin`, which does the beam search and the sampling."""

from typing import Any

from torch import Tensor
from transformers import BlipTextConfig, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import CausalLMOutputWithPast

from hf_multiloss.models.layers.text import TextDecoder
from hf_multiloss.models.layers.text_layer import Seen

CACHE_NAME = ALL_CACHE_NAMES[0]  # it changed between releases of transformers 5


class TextSearch(PreTrainedModel, GenerationMixin):
    """Lives for one `generate` call. The images are not among its inputs, so no beam copies them."""

    config_class = BlipTextConfig

    def __init__(
        self, config: BlipTextConfig, decoder: TextDecoder, images: list[Seen], settings: GenerationConfig
    ) -> None:
        super().__init__(config)
        self.text_decoder = decoder
        self.generation_config = settings
        self._images = images

    def forward(self, input_ids: Tensor, **inputs: Any) -> CausalLMOutputWithPast:
        cache = inputs.get(CACHE_NAME)
        logits = self.text_decoder.next_logits(input_ids, self._images, cache)
        return CausalLMOutputWithPast(logits=logits[:, None], **{CACHE_NAME: cache})

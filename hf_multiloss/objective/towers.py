"""What a model must offer for features to be computed from it."""

from typing import Any, Protocol

from torch import Tensor


class Towers(Protocol):
    """`images` is whatever `encode_images` returned. `reach` scales the gradient behind new heads."""

    def encode_images(self, pixel_values: Tensor) -> Any: ...

    def project_images(self, images: Any, reach: float) -> Tensor:
        """(images, dim), not yet of unit length."""

    def project_texts(self, input_ids: Tensor, mask: Tensor, reach: float) -> Tensor:
        """(texts, dim), not yet of unit length."""

    def match_logits(
        self, images: Any, input_ids: Tensor, mask: Tensor, image_of_text: Tensor, reach: float, chunks: int
    ) -> Tensor:
        """(texts, 2), for no match and match. Only one of `chunks` holds activations at a time."""

    def token_logits(
        self, images: Any, input_ids: Tensor, mask: Tensor, image_of_text: Tensor, prompt_ids: Tensor
    ) -> Tensor:
        """(targets, vocabulary), for each real token of `input_ids` but the first of its row."""

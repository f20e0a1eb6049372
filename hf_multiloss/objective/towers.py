"""What a model must offer for features to be computed from it."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor, nn


class Towers(Protocol):
    """`images` is whatever `encode_images` returned. Ids, masks and rows are on the host."""

    @property
    def classes(self) -> list[str]: ...

    def embedding_parameters(self) -> dict[str, nn.Parameter]:
        """Those that train and that the two embeddings depend on, by name."""

    def encode_images(self, pixel_values: Tensor) -> Any: ...

    def project_images(self, images: Any) -> Tensor:
        """(images, dim), not yet of unit length."""

    def project_texts(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """(texts, dim), not yet of unit length."""

    def class_logits(self, images: Any) -> Tensor:
        """(images, classes)."""


class FusedTowers(Towers, Protocol):
    """Those of a model whose text towers look at the image."""

    def match_logits(
        self, images: Any, input_ids: Tensor, mask: Tensor, image_of_text: Tensor, chunks: int
    ) -> Tensor:
        """(texts, 2), for no match and match. Only one of `chunks` holds activations at a time."""

    def token_logits(self, images: Any, batch: Mapping[str, Tensor]) -> Tensor:
        """(targets, vocabulary), for each real token but the first of each caption, or of each answer."""

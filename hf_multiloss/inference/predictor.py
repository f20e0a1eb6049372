"""Using a trained model."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self, cast

import torch
from PIL import Image

from hf_multiloss.data.collator import pixel_values
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.images import ImageSource, open_image
from hf_multiloss.inference.captioning import Caption, write_captions
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.opening import load_processor


class Predictor:
    """A model with its processor. Images are read exactly as in training."""

    def __init__(self, model: MultiLossBlip, processor: Any) -> None:
        self.model = model
        self.processor = processor

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike, device: str | torch.device | None = None) -> Self:
        """Opens a folder or Hub name in fp32, on the accelerator if there is one."""
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:  # a CPU-only build asserts
            raise InputError(f'The device "{device}" is not available: {error}') from error
        return cls(MultiLossBlip.from_pretrained(name).to(device), load_processor(name))

    def caption(self, images: ImageSource | Iterable[ImageSource], **options: Any) -> list[Caption]:
        """One caption for each image, with `.text` and `.score`. Options as in `stream_captions`."""
        return list(self.stream_captions(images, **options))

    def stream_captions(
        self,
        images: ImageSource | Iterable[ImageSource],
        batch_size: int = 8,
        prompt: str | None = None,
        **generation_options: Any,
    ) -> Iterator[Caption]:
        """Yields captions batch by batch. The prompt and generation options default to the saved ones."""
        if batch_size < 1:
            raise InputError(f"The batch size is {batch_size}. Give at least 1.")
        one = isinstance(images, str | os.PathLike | Image.Image | dict)
        waiting: Iterator[Any] = iter(cast(Iterable, [images] if one else images))
        self.model.eval()
        while batch := [open_image(image) for image in islice(waiting, batch_size)]:
            with torch.no_grad():
                states = self.model.vision_model(pixel_values(self.processor, batch).to(self.model.device))
            yield from write_captions(self.model, self.processor, states, prompt, **generation_options)

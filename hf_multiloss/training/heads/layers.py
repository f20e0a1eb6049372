"""Each new head's weights, from a sample of images. Every process must make the same calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.processes import from_all_processes, on_first_process
from hf_multiloss.data.batches.ids import class_numbers, pad, text_key
from hf_multiloss.fitting.classes import solve_classes
from hf_multiloss.fitting.projections import Pairs, Projections
from hf_multiloss.fitting.states import Affine, can_be_fitted
from hf_multiloss.inference.embeddings import TEXTS_AT_ONCE, in_chunks
from hf_multiloss.inference.revisits import Revisit, for_pairs
from hf_multiloss.losses.matching import draw_negatives
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.training.heads.sample import SeenImage, Texts

MATCHES_FOR_ITM = 256  # more gain little. Fewer images give several each
TEMPERATURE_OF_NEGATIVES = 0.05


def embedded_pairs(model: Any, images: Sequence[SeenImage], process: int, processes: int) -> Pairs:
    """With the text encoder as it is now. The processes share the distinct texts."""
    texts = Texts.of(images)
    chunks = list(enumerate(batches_of(texts.distinct, TEXTS_AT_ONCE)))[process::processes]
    mine = {number: model.text_states(*pad(chunk)).cpu() for number, chunk in chunks}
    found = {number: states for part in from_all_processes(mine) for number, states in part.items()}
    states = torch.cat([found[number] for number in sorted(found)]).double()[texts.text_of_pair]
    return Pairs(
        torch.stack([one.state for one in images]).double(), states, texts.image_of_pair, texts.positives
    )


def for_the_queue(found: Projections, images: Sequence[SeenImage], pairs: Pairs) -> dict[str, Tensor]:
    """The sample's pairs as `ContrastiveLoss.start_anew` takes them."""
    tables = {
        "images": F.normalize(found.images(pairs.images))[pairs.image_of_text].float(),
        "texts": F.normalize(found.texts(pairs.texts)).float(),
        "images.keys": torch.tensor([one.key for one in images])[pairs.image_of_text],
        "texts.keys": torch.tensor([text_key(text) for one in images for text in one.texts]),
    }
    return {name: rows.flip(0) for name, rows in tables.items()}


def itm_head(
    model: Any, images: Sequence[SeenImage], cosines: Tensor | None, revisit: Revisit, seed: int
) -> Affine | None:
    """Each match's text also stands with a hard and a random image, so that no text gives itself away.

    `cosines` has a row for each image and a column for each pair. `revisit` gives the patch features.
    """
    texts, generator = Texts.of(images), torch.Generator().manual_seed(seed)
    turn = torch.cat([torch.arange(len(one.texts)) for one in images])
    matches = turn.argsort(stable=True)[:MATCHES_FOR_ITM]  # every image's first text, then its second
    positives = texts.positives
    even = torch.zeros(len(matches), len(images))
    rows = [(texts.image_of_pair[matches], matches)]
    for logits in (even if cosines is None else cosines.T[matches] / TEMPERATURE_OF_NEGATIVES, even):
        with_one, negatives = draw_negatives(logits, positives.T[matches], generator)
        rows.append((negatives, matches[with_one]))
    image_of_row, pair_of_row = map(torch.cat, zip(*rows, strict=True))

    def states_of(encoded: EncodedImages, ids: Sequence[list[int]], of_texts: Tensor) -> Tensor:
        return torch.cat(
            [model.match_states(encoded, *one).float().cpu() for one in in_chunks(ids, of_texts)]
        )

    keys = torch.tensor([one.key for one in images])[image_of_row]
    ids = [texts.distinct[text] for text in texts.text_of_pair[pair_of_row].tolist()]
    states = for_pairs(states_of, keys, ids, revisit, model.device)
    labels = positives[image_of_row, pair_of_row].long()
    return _telling_apart(2, states, labels, texts.image_of_pair[pair_of_row])


def classifier(model: Any, images: Sequence[SeenImage]) -> Affine | None:
    states = model.class_states(EncodedImages(torch.stack([one.state for one in images])[:, None]))
    labels = class_numbers(torch.tensor([one.label_key for one in images]), model.classes)
    return _telling_apart(len(model.classes), states, labels, torch.arange(len(labels)))


def _telling_apart(classes: int, states: Tensor, labels: Tensor, image_of_row: Tensor) -> Affine | None:
    if len(labels.unique()) < 2 or not can_be_fitted(states):
        return None
    return on_first_process(partial(solve_classes, states.double(), labels, image_of_row, classes))

"""Using a trained model."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn, Self

import torch
from PIL import Image
from torch import Tensor

from hf_multiloss.common.chance import ITC_AUROC, ITM_AUROC, at_chance
from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.precision import HALF_TYPES, autocast, best_precision
from hf_multiloss.data.batches.pixels import load_pixels
from hf_multiloss.data.images import ImageSource
from hf_multiloss.inference import embeddings
from hf_multiloss.inference.answers import Answerer
from hf_multiloss.inference.captions import SAMPLING, Prediction, write_captions
from hf_multiloss.inference.pairs import Images, Texts, each_image, each_text, pair_up
from hf_multiloss.inference.reranking import ITM, NO_RERANKER, chosen_reranker, rerankers, reranking_score
from hf_multiloss.inference.revisits import PairWork
from hf_multiloss.losses.similarity import saved_temperature
from hf_multiloss.models.base import PROJECTIONS, MultiLossModel
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder, DualEncoderConfig
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.models.pretrained import load_processor, read_config

BATCH_SIZE = 8
MOST_SAMPLES = 100


class Match(NamedTuple):
    probability: float | None  # by the ITM head, if the model has one
    similarity: float | None  # the cosine of the two embeddings, if the model has them

    @property
    def score(self) -> float | None:
        return self.similarity if self.probability is None else self.probability


Query = str | os.PathLike | Image.Image  # a text, or else an image


class Hit(NamedTuple):
    image: ImageSource
    score: float


class Predictor:
    """A model with its processor. Images are read exactly as in training.

    Where a method takes images and texts, it pairs them in order. A single image or text goes with all of
    the other kind, and an image that stands several times is encoded once. `batch_size` counts images.

    `precision` is bf16, fp16 or fp32. By default it is half on a GPU, as in training, and fp32 elsewhere.
    """

    def __init__(self, model: Any, processor: Any, precision: str | None = None) -> None:
        if precision not in (None, "fp32", *HALF_TYPES):
            raise InputError(f'The precision "{precision}" is unknown. Give bf16, fp16 or fp32.')
        self.model = model
        self.processor = processor
        self.precision = precision

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike, device: str | torch.device | None = None, precision: str | None = None
    ) -> Self:
        """Opens a folder or Hub name, on the accelerator if there is one."""
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:  # a CPU-only build asserts
            raise InputError(f'The device "{device}" is not available: {error}') from error
        return cls(load_any_model(name).to(device), load_processor(name), precision)

    def autocast(self) -> AbstractContextManager:
        """Only for the model's own work: cosines between embeddings need fp32."""
        device = self.model.device
        precision = self.precision or best_precision(device.type)
        return autocast(device, precision) if precision in HALF_TYPES else nullcontext()

    def caption(
        self, images: Images, batch_size: int = BATCH_SIZE, prompt: str | None = None, **options: Any
    ) -> list[Prediction]:
        """One caption for each image. The prompt and `generate`'s options default to the saved ones."""
        self._require(not self.model.task.answers and self.model.is_trained("text_decoder"), "write captions")
        with self.autocast():
            return [
                caption
                for encoded in self._encode(images, batch_size)
                for caption in write_captions(self.model, self.processor, encoded.states, prompt, **options)
            ]

    def sample_captions(
        self,
        images: Images,
        count: int,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        prompt: str | None = None,
        **options: Any,
    ) -> list[list[Prediction]]:
        """`count` captions for each image, drawn at random. The other images have no say in them."""
        self._require(not self.model.task.answers and self.model.is_trained("text_decoder"), "write captions")
        if not 0 < count <= MOST_SAMPLES:
            raise InputError(f"The number of samples is {count}. Give 1 to {MOST_SAMPLES}.")
        device, found = self.model.device, []
        with (
            self.autocast(),
            torch.random.fork_rng([device][: device.type != "cpu"], device_type=device.type),
        ):
            for states in (one for encoded in self._encode(images, batch_size) for one in encoded.states):
                torch.manual_seed(stable_key(seed))
                copies = states.expand(count, -1, -1)
                found.append(write_captions(self.model, self.processor, copies, prompt, **SAMPLING | options))
        return found

    def answer(
        self,
        images: Images,
        questions: Texts,
        candidates: Sequence[str] | None = None,
        batch_size: int = BATCH_SIZE,
        **options: Any,
    ) -> list[Prediction]:
        """One answer for each pair: written with `generate`'s options, or the likeliest of `candidates`."""
        can = self.model.task.answers and self.model.is_trained("text_encoder", "text_decoder")
        self._require(can, "answer questions")
        answerer = Answerer(self.model, self.processor, candidates, **options)
        return self._for_pairs(images, questions, batch_size, answerer)

    def match(self, images: Images, texts: Texts, batch_size: int = BATCH_SIZE) -> list[Match]:
        """How well each pair's text fits its image. A head that validation found at chance has no say."""
        model = self.model
        has_head, has_embeddings = model.is_trained("itm_head"), model.is_trained(*PROJECTIONS)
        self._require(has_head or has_embeddings, "match images with texts")
        useless = [at_chance(name, model.contents.head_scores) for name in (ITM_AUROC, ITC_AUROC)]
        has_head, has_embeddings = has_head and not useless[0], has_embeddings and not useless[1]
        if not (has_head or has_embeddings):
            _refuse("match images with texts", *filter(None, useless))
        if useless[0]:
            warnings.warn(f"This model's {useless[0]}. The score is the cosine.", stacklevel=2)

        def score(encoded: EncodedImages, ids: Sequence[list[int]], rows: Tensor) -> list[Match]:
            probabilities: list[Any] = [None] * len(ids)
            similarities = probabilities
            if has_head:
                probabilities = embeddings.match_log_odds(model, encoded, ids, rows).sigmoid().tolist()
            if has_embeddings:
                image_embeds = embeddings.embed_images(model, encoded)[rows]
                similarities = (image_embeds * embeddings.embed_texts(model, ids)).sum(1).tolist()
            return list(map(Match, probabilities, similarities))

        return self._for_pairs(images, texts, batch_size, score)

    def embed_images(self, images: Images, batch_size: int = BATCH_SIZE) -> Tensor:
        """(images, dim), of unit length, on the CPU."""
        empty = self._no_embeddings()
        batches = self._encode(images, batch_size)
        with self.autocast():
            return torch.cat([empty, *(embeddings.embed_images(self.model, encoded) for encoded in batches)])

    def embed_texts(self, texts: Texts) -> Tensor:
        """(texts, dim), of unit length, on the CPU."""
        empty = self._no_embeddings()
        ids = embeddings.texts_to_ids(self.model, self.processor, each_text(texts))
        with self.autocast():
            return embeddings.embed_texts(self.model.eval(), ids) if ids else empty

    def search(
        self, images: Images, query: Query, top_k: int = 10, rerank: int = 0, batch_size: int = BATCH_SIZE
    ) -> list[Hit]:
        """The images that fit a text best by cosine, or are most like an image (a `Path` or a PIL image).

        With `rerank`, that many of the best are reordered, or `top_k` if more. Their score is then the cosine
        plus ITM's log-odds or the decoder's log-likelihood: whichever did better in validation, and neither
        if neither helped there. For many queries, use a `SearchIndex`.
        """
        rank, sources = self.ranker(query, top_k, rerank, batch_size), list(each_image(images))
        return rank(self.embed_images(sources, batch_size), sources)

    def ranker(
        self, query: Query, top_k: int = 10, rerank: int = 0, batch_size: int = BATCH_SIZE
    ) -> Callable[[Tensor, Sequence[ImageSource]], list[Hit]]:
        """`search` for images whose embeddings are known. A search that cannot be made is refused at once."""
        if top_k < 1 or rerank < 0:
            raise InputError(f"top_k is {top_k} and rerank {rerank}. Give at least 1 and 0.")
        if rerank and not isinstance(query, str):
            raise InputError("Only a search for a text can be re-ranked.")
        self._require_useful_embeddings("search")
        reranker = self._reranker() if rerank else None
        wanted = (self.embed_texts([query]) if isinstance(query, str) else self.embed_images([query]))[0]

        def rank(known: Tensor, sources: Sequence[ImageSource]) -> list[Hit]:
            scores, order = (
                one[: max(top_k, rerank)] for one in (known @ wanted).sort(descending=True, stable=True)
            )
            best = [sources[index] for index in order.tolist()]
            if reranker and best:
                evidence = self._for_pairs(best, str(query), batch_size, reranker)
                scores = reranking_score(torch.stack(evidence), scores)
            return sorted(map(Hit, best, scores.tolist()), key=lambda hit: -hit.score)[:top_k]

        return rank

    @torch.no_grad()
    def classify(
        self, images: Images, classes: Sequence[str] | None = None, batch_size: int = BATCH_SIZE
    ) -> list[Prediction]:
        """Each image's likeliest class with its probability: by the trained head, or among `classes`.

        Those are compared with the image as texts, so write them as the captions were.
        """
        model, batches = self.model, batches_of(each_image(images), batch_size)
        if classes is None:
            self._require(model.is_trained("classifier"), "classify unless you give the classes as texts")
            names = model.classes
            logits = (self._class_logits(batch) for batch in batches)
        else:
            self._require_useful_embeddings("choose among texts")
            names = list(dict.fromkeys(each_text(classes)))
            distinct = set(map(tuple, embeddings.texts_to_ids(model, self.processor, names)))
            if len(distinct) < max(2, len(names)):
                raise InputError(
                    f"The classes are {names}. Give two or more that the tokenizer tells apart: it may "
                    "ignore case, and turns what it does not know into [UNK]."
                )
            texts = self.embed_texts(names) / saved_temperature(model.losses.state_dict())
            logits = (self.embed_images(batch, batch_size) @ texts.T for batch in batches)
        best = (row.float().softmax(0).max(0) for batch in logits for row in batch)
        return [Prediction(names[int(index)], float(probability)) for probability, index in best]

    def _class_logits(self, images: Sequence[ImageSource]) -> Tensor:
        with self.autocast():
            [encoded] = self._encode(images, len(images))
            return self.model.class_logits(encoded).cpu()

    def _encode(self, images: Images, batch_size: int) -> Iterator[EncodedImages]:
        self.model.eval()
        for batch in batches_of(each_image(images), batch_size):
            pixels = load_pixels(self.processor, batch).values
            with torch.no_grad():
                encoded = self.model.encode_images(pixels.to(self.model.device))
            yield encoded

    def _for_pairs[T](
        self, images: Images, texts: Texts, batch_size: int, predict: Callable[..., Iterable[T]]
    ) -> list[T]:
        """`predict` gets a batch of encoded images, their texts' ids, and each text's image row."""
        distinct, texts = pair_up(images, texts)
        ids = embeddings.texts_to_ids(self.model, self.processor, texts)
        results: dict[int, T] = {}
        for batch in batches_of(distinct, batch_size):
            pairs = [pair for one in batch for pair in one.pairs]
            rows = torch.tensor([row for row, one in enumerate(batch) for _ in one.pairs])
            with self.autocast():
                [encoded] = self._encode([one.image for one in batch], batch_size)
                found = predict(encoded, [ids[pair] for pair in pairs], rows)
            results.update(zip(pairs, found, strict=True))
        return [results[pair] for pair in range(len(texts))]

    def _no_embeddings(self) -> Tensor:
        self._require(self.model.is_trained(*PROJECTIONS), "embed images and texts")
        return torch.empty(0, self.model.vision_proj.out_features)

    def _reranker(self) -> PairWork | None:
        name, possible = chosen_reranker(self.model), rerankers(self.model, self.processor)
        self._require(name in (*possible, NO_RERANKER), "re-rank, which needs an ITM head")
        if name == ITM and (useless := at_chance(ITM_AUROC, self.model.contents.head_scores)):
            _refuse("re-rank", useless)
        return possible.get(name)

    def _require_useful_embeddings(self, ability: str) -> None:
        if useless := at_chance(ITC_AUROC, self.model.contents.head_scores):
            _refuse(ability, useless)

    def _require(self, can: bool, ability: str) -> None:
        if not can:
            raise InputError(
                f"This {self.model.task} model cannot {ability}. Use or train one that has the loss for it."
            )


def _refuse(ability: str, *evidence: str) -> NoReturn:
    raise InputError(
        f"This model cannot {ability}. Its {'. Its '.join(evidence)}. Train it longer or on more images, "
        "with texts that tell the images apart."
    )


def load_any_model(name: str | os.PathLike) -> MultiLossModel:
    is_dual = read_config(name, {}).get("model_type") == DualEncoderConfig.model_type
    return (DualEncoder if is_dual else MultiLossBlip).from_pretrained(name)

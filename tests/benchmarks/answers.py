"""`Predictor.answer` beside stock BLIP with a row for each question: writing answers, and ranking them."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from transformers import BlipForQuestionAnswering

from hf_multiloss import Predictor
from hf_multiloss.inference.answers import SHORTLIST
from hf_multiloss.models.vocabulary import fit_first_token
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.random_data import WORDS, processor, random_records
from tests.benchmarks.stock import as_stock
from tests.benchmarks.timing import DEVICE, Row, in_turns

QUESTIONS_PER_IMAGE = 5  # VQAv2 has 5.4
QUESTION_WORDS = 7  # for all, since stock's decoder attends to padding
CANDIDATES, ANSWER_WORDS = 1000, [1] * 17 + [2, 2, 3]  # of VQA's answers, about nine in ten are one word
WRITING = {"num_beams": 3, "min_new_tokens": 3, "max_new_tokens": 3}


@torch.no_grad()
def rows(options):
    model, texts = full_size_blip("base", options.layers, ["lm"], "vqa").to(DEVICE).eval(), processor()
    text = model.config.text_config
    text.sep_token_id = texts.tokenizer.sep_token_id
    fit_first_token(texts.tokenizer, text, True)
    ours, stock = Predictor(model, texts), as_stock(BlipForQuestionAnswering, model)
    rng = random.Random(options.seed)
    candidates = [
        " ".join([first, *rng.choices(WORDS, k=rng.choice(ANSWER_WORDS) - 1)]) for first in WORDS[:CANDIDATES]
    ]
    images = [one["image"] for one in random_records(2, 1) for _ in range(QUESTIONS_PER_IMAGE)]
    questions = [" ".join(rng.choices(WORDS, k=QUESTION_WORDS)) for _ in images]

    def inputs():
        return texts(images, questions, return_tensors="pt").to(DEVICE)

    def write():
        return texts.batch_decode(stock.generate(**inputs(), **WRITING), skip_special_tokens=True)

    def rank():
        return [candidates[best] for best in _rank(stock, inputs(), texts.tokenizer, candidates)]

    for work, peer, settings in [
        ("VQA", write, WRITING),
        (f"Ranking {CANDIDATES:,} answers", rank, {"candidates": candidates}),
    ]:
        answer = partial(ours.answer, images, questions, **settings)
        assert peer() == [one.text for one in answer()]
        times = in_turns(peer, answer, options.rounds)
        yield Row(f"{work}, 2 images x {QUESTIONS_PER_IMAGE} questions", *times, 3.0)


def _rank(stock, inputs, tokenizer, candidates):
    """As in the paper: a shortlist by the first token, and then each of those answers in full."""
    patches = stock.vision_model(inputs["pixel_values"]).last_hidden_state
    asked = stock.text_encoder(inputs["input_ids"], encoder_hidden_states=patches).last_hidden_state
    answers = tokenizer(candidates, padding=True, return_tensors="pt").to(DEVICE)
    ids, mask = answers["input_ids"], answers["attention_mask"]
    ids[:, 0] = stock.config.text_config.bos_token_id
    decode = partial(stock.text_decoder, use_cache=False)
    first = decode(ids[: len(asked), :1], encoder_hidden_states=asked).logits[:, 0, ids[:, 1]]
    for question, shortlist in zip(asked, first.topk(SHORTLIST).indices, strict=True):
        seen = question.expand(SHORTLIST, -1, -1)
        logits = decode(ids[shortlist], mask[shortlist], encoder_hidden_states=seen).logits
        losses = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[shortlist, 1:].flatten(), reduction="none")
        yield int(shortlist[(losses.view(SHORTLIST, -1) * mask[shortlist, 1:]).sum(1).argmin()])

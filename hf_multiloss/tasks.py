"""All that differs between the four tasks, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hf_multiloss.common.errors import InputError

TextKind = Literal["captions", "questions"]

LARGE_CAPTIONER = "Salesforce/blip-image-captioning-large"
SEARCH_FLAGS = ("num_beams", "max_new_tokens", "repetition_penalty")


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        description: Of its model, for the card.
        weights: The preset's. Those of 0 are there for `--loss_weights` to turn on.
        metrics: The headline ones.
        flags: Those that some other task refuses.
        stock_class: The class of `transformers` that opens the result, if there is one.
        stock_parts: That class's children besides the vision tower. The first one owns any shared weight.
        texts: What it reads of a record.
        max_new_tokens: The longest text that it writes by default.
        learning_rates: Of the text and vision towers. BLIP's authors fine-tune their base model at 1e-5.
        contrast: The options in which the preset's contrastive loss differs from BLIP's.
    """

    name: str
    description: str
    weights: Mapping[str, float]
    metrics: tuple[str, ...]
    flags: tuple[str, ...]
    stock_class: str | None = None
    stock_parts: tuple[str, ...] = ()
    texts: TextKind = "captions"
    max_new_tokens: int = 0
    learning_rates: tuple[float, float] = (1e-4, 1e-5)
    contrast: Mapping[str, Any] = field(default_factory=dict)
    hub_tag: str | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def writes(self) -> bool:
        """Whether its model writes texts. Otherwise that compares them with images."""
        return "text_decoder" in self.stock_parts

    @property
    def answers(self) -> bool:
        return self.texts == "questions"

    @property
    def captions(self) -> bool:
        return self.writes and not self.answers


CAPTION = Task(
    "caption",
    "A BLIP captioner",
    weights={"lm": 1.0, "itc": 0.5, "itm": 0.5, "sigmoid": 0.0},
    metrics=("cider", "bleu4"),
    flags=("prompt", *SEARCH_FLAGS),
    stock_class="BlipForConditionalGeneration",
    stock_parts=("text_decoder",),
    max_new_tokens=40,
    hub_tag="image-to-text",
)
VQA = Task(
    "vqa",
    "A BLIP model that answers questions about images",
    weights={"lm": 0.3, "itc": 0.7, "itm": 1.0, "sigmoid": 0.0},
    metrics=("vqa_accuracy",),
    flags=("answer_candidates", *SEARCH_FLAGS),
    stock_class="BlipForQuestionAnswering",
    stock_parts=("text_encoder", "text_decoder"),
    texts="questions",
    max_new_tokens=10,
    learning_rates=(5e-5, 1e-5),  # at 1e-4 a short run forgets the question, and gives the commonest answer
    hub_tag="visual-question-answering",
)
RETRIEVAL = Task(
    "retrieval",
    "A BLIP model for image-text retrieval",
    weights={"itc": 1.0, "itm": 0.5, "sigmoid": 0.0, "lm": 0.0},
    metrics=("text_to_image_r1", "reranked_text_to_image_r1"),
    flags=("rerank_top_k",),
    stock_class="BlipForImageTextRetrieval",
    stock_parts=("text_encoder", "vision_proj", "text_proj", "itm_head"),
)
DUAL_ENCODER = Task(
    "dual_encoder",
    "A dual encoder of images and texts",
    weights={"contrastive": 0.5, "classification": 0.5, "sigmoid": 0.0},
    metrics=("accuracy", "text_to_image_r1"),
    flags=("freeze_batch_norm",),
    learning_rates=(1e-4, 1e-4),
    contrast={"temperature": 0.1, "learn_temperature": False, "direction": "image_to_text"},
)
TASKS = {task.name: task for task in (CAPTION, VQA, RETRIEVAL, DUAL_ENCODER)}


def task_called(name: str | Task) -> Task:
    if str(name) not in TASKS:
        raise InputError(f'No preset or task is called "{name}". Choose from {", ".join(TASKS)}.')
    return TASKS[str(name)]

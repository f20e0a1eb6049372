"""Fine-tune BLIP with weighted contrastive, matching and language-modelling losses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_multiloss.common.errors import InputError as InputError
    from hf_multiloss.common.errors import TrainingStopped as TrainingStopped
    from hf_multiloss.data.batches.collator import ImageTextCollator as ImageTextCollator
    from hf_multiloss.data.load import load_image_text as load_image_text
    from hf_multiloss.evaluation.metrics.evaluate_api import CaptionMetrics as CaptionMetrics
    from hf_multiloss.inference.predictor import Predictor as Predictor
    from hf_multiloss.losses.classification import ClassificationLoss as ClassificationLoss
    from hf_multiloss.losses.concept_alignment import ConceptAlignmentLoss as ConceptAlignmentLoss
    from hf_multiloss.losses.contrastive import ContrastiveLoss as ContrastiveLoss
    from hf_multiloss.losses.language_modeling import LanguageModelingLoss as LanguageModelingLoss
    from hf_multiloss.losses.matching import MatchingLoss as MatchingLoss
    from hf_multiloss.losses.sigmoid import SigmoidLoss as SigmoidLoss
    from hf_multiloss.models.blip import MultiLossBlip as MultiLossBlip
    from hf_multiloss.models.dual_encoder import DualEncoder as DualEncoder
    from hf_multiloss.objective.features import Features as Features
    from hf_multiloss.objective.loss import Loss as Loss
    from hf_multiloss.training.arguments.arguments import MultiLossArguments as MultiLossArguments
    from hf_multiloss.training.trainer import MultiLossTrainer as MultiLossTrainer

# Imported on first use: `--help` should not wait for torch, nor the trainer need `datasets` or `evaluate`.
_MODULES = {
    "CaptionMetrics": "evaluation.metrics.evaluate_api",
    "ClassificationLoss": "losses.classification",
    "ConceptAlignmentLoss": "losses.concept_alignment",
    "ContrastiveLoss": "losses.contrastive",
    "DualEncoder": "models.dual_encoder",
    "Features": "objective.features",
    "ImageTextCollator": "data.batches.collator",
    "InputError": "common.errors",
    "LanguageModelingLoss": "losses.language_modeling",
    "Loss": "objective.loss",
    "MatchingLoss": "losses.matching",
    "MultiLossArguments": "training.arguments.arguments",
    "MultiLossBlip": "models.blip",
    "MultiLossTrainer": "training.trainer",
    "Predictor": "inference.predictor",
    "SigmoidLoss": "losses.sigmoid",
    "TrainingStopped": "common.errors",
    "load_image_text": "data.load",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

"""Fine-tune BLIP with weighted contrastive, matching and language-modelling losses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_multiloss.common.errors import InputError as InputError
    from hf_multiloss.common.errors import TrainingStopped as TrainingStopped
    from hf_multiloss.common.errors import exit_on_input_error as exit_on_input_error
    from hf_multiloss.data.batches.collator import ImageTextCollator as ImageTextCollator
    from hf_multiloss.data.labels import add_labels as add_labels
    from hf_multiloss.data.load import load_image_text as load_image_text
    from hf_multiloss.evaluation.metrics.evaluate_api import CaptionMetrics as CaptionMetrics
    from hf_multiloss.experiment.data import load_splits as load_splits
    from hf_multiloss.experiment.flags import RecipeArguments as RecipeArguments
    from hf_multiloss.experiment.flags import parse_flags as parse_flags
    from hf_multiloss.experiment.models import load_model as load_model
    from hf_multiloss.experiment.results import write_results as write_results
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
    "RecipeArguments": "experiment.flags",
    "SigmoidLoss": "losses.sigmoid",
    "TrainingStopped": "common.errors",
    "add_labels": "data.labels",
    "exit_on_input_error": "common.errors",
    "load_image_text": "data.load",
    "load_model": "experiment.models",
    "load_splits": "experiment.data",
    "parse_flags": "experiment.flags",
    "write_results": "experiment.results",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

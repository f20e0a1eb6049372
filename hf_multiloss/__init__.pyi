"""The public names."""

from .auditing.audit import audit as audit
from .common.errors import InputError as InputError
from .common.errors import TrainingStopped as TrainingStopped
from .common.errors import exit_on_input_error as exit_on_input_error
from .data.batches.collator import ImageTextCollator as ImageTextCollator
from .data.labels import add_labels as add_labels
from .data.load import load_image_text as load_image_text
from .evaluation.metrics.evaluate_api import CaptionMetrics as CaptionMetrics
from .experiment.data import load_splits as load_splits
from .experiment.flags import RecipeArguments as RecipeArguments
from .experiment.flags import parse_flags as parse_flags
from .experiment.models import load_model as load_model
from .experiment.results import write_results as write_results
from .inference.predictor import Predictor as Predictor
from .losses.classification import ClassificationLoss as ClassificationLoss
from .losses.concept_alignment import ConceptAlignmentLoss as ConceptAlignmentLoss
from .losses.contrastive import ContrastiveLoss as ContrastiveLoss
from .losses.language_modeling import LanguageModelingLoss as LanguageModelingLoss
from .losses.matching import MatchingLoss as MatchingLoss
from .losses.sigmoid import SigmoidLoss as SigmoidLoss
from .models.blip import MultiLossBlip as MultiLossBlip
from .models.dual_encoder import DualEncoder as DualEncoder
from .objective.features import Features as Features
from .objective.loss import Loss as Loss
from .training.arguments import MultiLossArguments as MultiLossArguments
from .training.trainer import MultiLossTrainer as MultiLossTrainer

"""Opening a saved model of either kind."""

import os

from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder, DualEncoderConfig
from hf_multiloss.models.opening import model_type


def load_any_model(name: str | os.PathLike) -> MultiLossModel:
    is_dual = model_type(name, {}) == DualEncoderConfig.model_type
    return (DualEncoder if is_dual else MultiLossBlip).from_pretrained(name)

"""The longest sequence that `model=hf` takes. The data asks before the model, which depends on the data, is built."""

import torch
import transformers

from pipetrain.config.schema import ModelConfig
from pipetrain.data.info import DataInfo
from pipetrain.models.hf.builder import AUTO_CLASSES
from pipetrain.models.hf.config import load_config
from pipetrain.models.hf.modules import text_limits


def positions(model: ModelConfig) -> int | None:
    config, auto = load_config(model, DataInfo()), getattr(transformers, AUTO_CLASSES[model.task])
    try:
        with torch.device("meta"):
            outline = auto.from_config(config, trust_remote_code=model.trust_remote_code)
    except Exception:  # building the model says why
        return None
    return text_limits(outline)[1]

"""Building the user's model without holding its weights, and saving it."""

from pipetrain.models.model import Model, build_model, build_whole

__all__ = ["Model", "build_model", "build_whole"]

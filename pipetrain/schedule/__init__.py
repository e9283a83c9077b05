"""From costs to a verified job plan: choose cuts and an order, add communication, verify, predict. No torch."""

from pipetrain.schedule.choice import choose
from pipetrain.schedule.layout import Layout, stage_costs
from pipetrain.schedule.lowering import lower, lower_evaluation
from pipetrain.schedule.prediction import Prediction, predict
from pipetrain.schedule.verifier import PlanError, verify

__all__ = [
    "Layout",
    "PlanError",
    "Prediction",
    "choose",
    "lower",
    "lower_evaluation",
    "predict",
    "stage_costs",
    "verify",
]

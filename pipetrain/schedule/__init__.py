"""From costs to a verified job plan: choose cuts and an order, add communication, verify, predict. No torch."""

from pipetrain.schedule import orders  # noqa: F401  registers the named schedules
from pipetrain.schedule.choice import check_settings, choose
from pipetrain.schedule.layout import Layout, stage_costs
from pipetrain.schedule.lowering import lower, lower_evaluation
from pipetrain.schedule.prediction import Prediction, predict
from pipetrain.schedule.verifier import PlanError, verify

__all__ = [
    "Layout",
    "PlanError",
    "Prediction",
    "check_settings",
    "choose",
    "lower",
    "lower_evaluation",
    "predict",
    "stage_costs",
    "verify",
]

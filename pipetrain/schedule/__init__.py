"""From costs to a verified job plan: choose cuts and an order, add communication, verify, predict. No torch."""

from pipetrain.schedule.choice import check_settings, choose
from pipetrain.schedule.lowering import lower, lower_evaluation
from pipetrain.schedule.prediction import Prediction, predict
from pipetrain.schedule.verifier import PlanError, verify

__all__ = ["PlanError", "Prediction", "check_settings", "choose", "lower", "lower_evaluation", "predict", "verify"]

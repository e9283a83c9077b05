"""Costs that are timed on the devices of the run."""

from pipetrain.planner.profile.profiler import Profiler

__all__ = ["Profiler"]

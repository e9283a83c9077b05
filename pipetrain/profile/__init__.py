"""Costs that are timed on the devices of the run."""

from pipetrain.profile.profiler import Profiler

__all__ = ["Profiler"]

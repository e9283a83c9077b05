"""Costs that are timed on the devices of the run."""

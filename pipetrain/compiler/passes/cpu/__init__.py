"""Passes that only help on a CPU."""

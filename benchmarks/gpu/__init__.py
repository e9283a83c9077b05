"""Timings and tests for a short turn on a GPU."""

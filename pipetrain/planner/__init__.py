"""Turns a model into stages, programs and a job plan. One file per phase; `planner.py` runs them in order."""

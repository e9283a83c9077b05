"""Executes a plan: no autograd, and no decisions."""

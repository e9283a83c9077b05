"""Executes a plan, in graph stages or in eager stages."""

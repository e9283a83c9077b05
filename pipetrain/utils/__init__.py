"""Helpers that depend on nothing else in pipetrain."""

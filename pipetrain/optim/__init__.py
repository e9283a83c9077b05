"""Updating the weights."""

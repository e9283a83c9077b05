"""Estimates of time and memory."""

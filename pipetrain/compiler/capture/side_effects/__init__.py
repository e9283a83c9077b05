"""Detects Python state that changes between calls of the model, which a graph would freeze without a warning."""

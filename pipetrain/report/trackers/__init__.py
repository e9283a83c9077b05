"""Weights & Biases and MLflow, each in a process of its own that follows metrics.jsonl. See docs/trackers.md."""

"""A declarative pipeline-parallel trainer for unedited PyTorch models."""

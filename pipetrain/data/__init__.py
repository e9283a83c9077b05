"""Datasets, tokenizers and the loader."""

"""Choosing, running and saving a tokenizer."""

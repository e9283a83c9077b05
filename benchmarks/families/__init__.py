"""Tiny random models of the transformers families, trained at pp=2 and in plain PyTorch."""

"""Datasets that can only be read in order. Every rank reads the whole stream, and keeps its replica's microbatches."""

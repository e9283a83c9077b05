"""Traces a repeated block once, and copies its ops for each block that makes the same calls of torch."""

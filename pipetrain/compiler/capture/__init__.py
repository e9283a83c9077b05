"""Tracing one microbatch's forward and backward pass into a graph."""

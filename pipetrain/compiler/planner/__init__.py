"""Cutting a step graph into stages, with a program for each kind of job."""

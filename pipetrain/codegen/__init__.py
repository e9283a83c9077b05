"""Turning a program into a function."""

"""The typed schema, and loading and checking a config against it."""

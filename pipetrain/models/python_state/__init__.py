"""The Python state that a model can reach: finding it, comparing it and putting it back."""

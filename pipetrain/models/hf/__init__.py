"""Building, inspecting and saving transformers models."""

"""One module for each `data.kind`."""

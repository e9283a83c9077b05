"""Building a model without its weights, and computing each weight only on the ranks that hold it."""

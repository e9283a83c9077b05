"""Plans eager stages: watches a few calls of the model, and cuts it where it takes up new weights."""

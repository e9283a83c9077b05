"""What a run minimises. An objective function takes the model, a microbatch and its frozen models, and gives a loss."""

"""Writing a trained model, for a run's model/ folder and for `pipetrain export`."""

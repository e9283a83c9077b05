"""How `data=labelled` reads, stores and numbers the labels of each `model.task`."""

# The model's own loss, or loss._target_.
kind: model

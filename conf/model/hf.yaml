# A transformers model: model.name, or model.config with a model_type.
kind: hf

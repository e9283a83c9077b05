# 1F1B that recomputes activations instead of keeping them.
schedule: 1f1b
chunks: null
recompute: full

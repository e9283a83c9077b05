# Search for the fastest order that fits pipeline.activation_ratio.
schedule: auto
chunks: null

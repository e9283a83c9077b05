# Warm up, then fall to min_lr along half a cosine.
kind: cosine
warmup_steps: 0
min_lr: 0.0
total_steps: null

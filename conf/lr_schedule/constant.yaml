# Warm up, then hold the rate.
kind: constant
warmup_steps: 0
warmup_ratio: null
min_lr: 0.0

# Warm up, then hold the rate.
kind: constant
warmup_steps: 0
min_lr: 0.0

# Warm up, hold the rate, and fall to min_lr in a straight line over the last steps.
kind: wsd
warmup_steps: 0
warmup_ratio: null
decay_ratio: 0.1
min_lr: 0.0
total_steps: null

# Warm up, then fall to min_lr in a straight line.
kind: linear
warmup_steps: 0
warmup_ratio: null
min_lr: 0.0
total_steps: null

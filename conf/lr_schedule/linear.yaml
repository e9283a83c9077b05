# Warm up, then fall to min_lr in a straight line.
kind: linear
warmup_steps: 0
min_lr: 0.0
total_steps: null

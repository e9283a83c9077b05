# DeepSpeed's WarmupDecayLR, rate for rate.
kind: deepspeed_decay
warmup_steps: 1000
warmup_ratio: null
warmup_type: log
min_lr: 0.0
total_steps: null

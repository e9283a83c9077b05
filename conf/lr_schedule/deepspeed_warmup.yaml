# DeepSpeed's WarmupLR, rate for rate.
kind: deepspeed_warmup
warmup_steps: 1000
warmup_ratio: null
warmup_type: log
min_lr: 0.0

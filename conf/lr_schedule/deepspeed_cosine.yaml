# DeepSpeed's WarmupCosineLR, rate for rate.
kind: deepspeed_cosine
warmup_steps: 1000
warmup_ratio: null
warmup_type: log
warmup_min_ratio: 0.0
cos_min_ratio: 1.0e-4
total_steps: null

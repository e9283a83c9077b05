# Full precision.
kind: fp32

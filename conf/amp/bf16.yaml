# bfloat16 compute, fp32 master weights.
kind: bf16

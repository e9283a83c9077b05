# float16 compute, fp32 master weights, dynamic loss scaling.
kind: fp16

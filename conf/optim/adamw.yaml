# torch.optim.AdamW. Its other arguments (betas, eps, amsgrad) can be set too.
kind: adamw
lr: 1.0e-4
weight_decay: 0.01

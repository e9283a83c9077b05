# torch.optim.SGD. Its other arguments (momentum, dampening, nesterov) can be set too.
kind: sgd
lr: 1.0e-3
weight_decay: 0.0

# Your own model, dataset and collate function, from a Python file beside the recipe.
# To start a project, copy this file and digit_sorter.py.
model: {_target_: digit_sorter.Sorter, width: 64, depth: 4}
data:
  train: {_target_: digit_sorter.make_rows, count: 8192, seed: 0}
  eval: {_target_: digit_sorter.make_rows, count: 256, seed: 1}
  collate: {_target_: digit_sorter.pad_batch, _partial_: true}  # _partial_: the function itself, not its result
optim: {kind: adamw, lr: 3.0e-3}
lr_schedule: {kind: cosine, warmup_steps: 20}
train: {steps: 300, batch_size: 32, microbatch_size: 8, eval_every: 100}

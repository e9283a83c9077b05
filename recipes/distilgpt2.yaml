# Fine-tune distilgpt2 on a text file.
#   pipetrain recipe=distilgpt2 data.path=my_text.txt
model: {kind: hf, name: distilbert/distilgpt2}
data:
  kind: text
  path: python:docs  # Python's own documentation, until you name a file, a folder or a glob
  seq_len: 128
optim: {kind: adamw, lr: 5.0e-5}
lr_schedule: {kind: linear, warmup_steps: 10}
train: {epochs: 1, batch_size: 8, microbatch_size: 2, decay: matrices}

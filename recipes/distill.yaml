# Distil GPT-2 into the smaller distilgpt2 on a text file. The teacher is frozen, and is cut into stages too.
#   pipetrain recipe=distill data.path=my_text.txt
model: {kind: hf, name: distilbert/distilgpt2}
objective:
  kind: distill
  teacher: openai-community/gpt2  # it must have the model's vocabulary
  temperature: 2
  alpha: 0.5  # the share of the teacher's term in the loss; the rest is the cross-entropy
data:
  kind: text
  path: python:docs  # Python's own documentation, until you name a file, a folder or a glob
  seq_len: 128
optim: {kind: adamw, lr: 5.0e-5}
lr_schedule: {kind: linear, warmup_steps: 10}
train: {epochs: 1, batch_size: 8, microbatch_size: 2, decay: matrices}

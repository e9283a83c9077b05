# A character-level GPT from scratch, at nanoGPT's setting for a CPU.
#   pipetrain recipe=char_gpt data.path=tinyshakespeare.txt
model:
  config:  # a stock GPT-2; its vocabulary is the characters of the text
    model_type: gpt2
    n_layer: 4
    n_head: 4
    n_embd: 128
    n_positions: 64
    embd_pdrop: 0.0
    attn_pdrop: 0.0
    resid_pdrop: 0.0
data:
  kind: text
  path: python:docs  # Python's own documentation, until you name a file
  tokenizer: char
  seq_len: 64
  eval_fraction: 0.1
optim: {kind: adamw, lr: 1.0e-3, betas: [0.9, 0.99], weight_decay: 0.1}
lr_schedule: {kind: cosine, warmup_steps: 100, min_lr: 1.0e-4}
train: {steps: 2000, batch_size: 12, microbatch_size: 3, decay: matrices, eval_every: 250}

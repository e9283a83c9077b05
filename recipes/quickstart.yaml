# A small Llama learns Python's own documentation, byte by byte, with no download.
model:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    max_position_embeddings: 1024
data:
  kind: text
  path: python:docs
  tokenizer: bytes
  seq_len: 64
optim: {kind: adamw, lr: 3.0e-3}
lr_schedule: {kind: cosine, warmup_steps: 10}
train: {steps: 150, batch_size: 16, microbatch_size: 4, eval_every: 50}

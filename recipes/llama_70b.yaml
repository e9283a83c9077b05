# A Llama of 70 billion parameters on 16 pipeline ranks, given only as a config.
# Planning it needs no weights and no GPU:  pipetrain plan recipe=llama_70b
# To train it, set data.path and data.tokenizer, and name your cards, as in hardware=h100: the plan then says
# whether it fits, and with what settings it would.
model:
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_theta: 500000.0
data:
  kind: text
  path: python:docs
  tokenizer: bytes
  seq_len: 2048
mesh: {pp: 16}
amp: bf16
optim: {kind: adamw, lr: 1.5e-4, betas: [0.9, 0.95], weight_decay: 0.1}
lr_schedule: {kind: cosine, warmup_steps: 100, min_lr: 1.5e-5}
train: {steps: 1000, batch_size: 128, microbatch_size: 1, decay: matrices}  # 128 microbatches

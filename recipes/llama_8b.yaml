# A full fine-tune of Llama 3.1 8B on eight 24 GB cards, given here only as a config.
# Planning it needs no weights and no GPU:  pipetrain plan recipe=llama_8b
# To train, set model.name to the pretrained model, data.path to your text, and data.tokenizer=auto.
model:
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rope_theta: 500000.0
data:
  kind: text
  path: python:docs
  tokenizer: bytes
  seq_len: 2048
hardware: rtx4090
mesh: {pp: 8}
pipeline: {recompute: auto}
amp: {kind: bf16, level: O2}
optim: {kind: adamw, lr: 1.0e-5, betas: [0.9, 0.95], weight_decay: 0.1}
lr_schedule: {kind: cosine, warmup_steps: 20, min_lr: 1.0e-6}
train: {steps: 500, batch_size: 64, microbatch_size: 1, decay: matrices}

# QLoRA of a Llama of 70 billion parameters on two 24 GB cards. The model's config is that of llama_70b.
# Planning it needs no weights and no GPU:  pipetrain plan recipe=qlora_70b
# To train, set model.name to the pretrained model, data.path to your text, and data.tokenizer=auto.
defaults: [llama_70b]
model:
  quantize: nf4
  lora: {rank: 16, alpha: 32, targets: [q_proj, k_proj, v_proj, o_proj]}
data: {seq_len: 1024}
hardware: rtx4090
mesh: {pp: 2}
pipeline: {recompute: auto}
amp: {kind: bf16, level: O2}
optim: {lr: 1.0e-4, weight_decay: 0.0}
lr_schedule: {warmup_steps: 20, min_lr: 1.0e-5}
train: {steps: 500, batch_size: 16}

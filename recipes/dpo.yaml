# Teach SmolLM2-135M-Instruct to prefer some answers to others, with DPO and LoRA.
#   pipetrain recipe=dpo data.path=my_pairs.jsonl
# The reference is the same weights without their adapters.
model:
  kind: hf
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
objective: {kind: dpo, beta: 0.1}
data:
  kind: preference  # records with a prompt, a chosen answer and a rejected one
  path: samples/preferences.jsonl  # a few made-up pairs, which prefer a plain answer to an evasive one
  eval_fraction: 0.2
optim: {kind: adamw, lr: 1.0e-4, weight_decay: 0.0}
lr_schedule: {kind: cosine, warmup_steps: 2}
train: {epochs: 3, batch_size: 8, microbatch_size: 2}

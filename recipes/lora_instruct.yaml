# Instruction-tune SmolLM2-135M with LoRA; the run's model/ opens with peft.
#   pipetrain recipe=lora_instruct data.path=my_instructions.jsonl
# This model has no chat template, so prompt the result with your request and a newline.
model:
  kind: hf
  name: HuggingFaceTB/SmolLM2-135M
  lora: {rank: 8, alpha: 16, targets: [q_proj, k_proj, v_proj, o_proj]}
data:
  kind: instruct  # records with a prompt and a response, or with messages; only answers count in the loss
  path: samples/instructions.jsonl  # a few made-up records, to show the format
optim: {kind: adamw, lr: 5.0e-4, weight_decay: 0.0}
lr_schedule: {kind: cosine, warmup_steps: 2}
train: {epochs: 3, batch_size: 8, microbatch_size: 2}

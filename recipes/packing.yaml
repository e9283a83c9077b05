# Instruction-tune SmolLM2-135M with each microbatch's rows laid end to end, so that no time goes into padding.
#   pipetrain recipe=packing data.path=my_instructions.jsonl
# The result is that of data.packing=false. The more rows a microbatch has, the more padding there is to drop.
model:
  kind: hf
  name: HuggingFaceTB/SmolLM2-135M
data:
  kind: instruct
  path: samples/instructions.jsonl  # a few made-up records, to show the format
  packing: true
optim: {kind: adamw, lr: 2.0e-5, weight_decay: 0.0}
lr_schedule: {kind: cosine, warmup_steps: 2}
train: {epochs: 3, batch_size: 8, microbatch_size: 4}

# The option that each group starts from. Every other default is in pipetrain/config/schema.py.
defaults:
  - mesh: auto
  - pipeline: 1f1b
  - amp: fp32
  - hardware: local
  - cuda_graph: disabled
  - model: hf
  - data: text
  - objective: model
  - optim: adamw
  - lr_schedule: constant
  - _self_
  - recipe: quickstart  # left out when another file or the command line gives a model

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}
  job:
    name: pipetrain
    chdir: false
  # pipetrain writes .hydra/ itself, once it knows that no other run is using the folder.
  output_subdir: null

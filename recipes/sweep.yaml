# The quickstart at three learning rates and two schedules, ending with a table.
defaults: [quickstart]
train: {steps: 40, eval_every: null}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optim.lr: 3e-4,1e-3,3e-3
      pipeline.schedule: 1f1b,zb_h1

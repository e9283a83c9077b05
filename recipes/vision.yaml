# A small vision transformer from scratch, on drawn shapes or on your images.
#   pipetrain recipe=vision data=images data.path=my_photos    (a folder for each class)
model:
  task: image_classification
  config:  # the classes come from the data
    model_type: vit
    image_size: 32
    patch_size: 4
    hidden_size: 64
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 4
data:
  train: {_target_: drawn_shapes.DrawnShapes, count: 4096, seed: 0}
  eval: {_target_: drawn_shapes.DrawnShapes, count: 256, seed: 1}
  eval_fraction: 0.1  # of each class, with data=images
optim: {kind: adamw, lr: 1.0e-3, weight_decay: 0.05}
lr_schedule: {kind: cosine, warmup_steps: 20}
train: {steps: 300, batch_size: 32, microbatch_size: 8, decay: matrices, eval_every: 100}

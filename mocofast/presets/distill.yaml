# Teach any backbone the features of `model.teacher`, which sees each image only once.
# With `model.init`, the rules in engine/fitting.py switch to AdamW and to views of one size.
# The target is that of the whole image, so a view must show most of it, in its true colours.
augment: {min_area: 0.5, jitter_p: 0.0, grey_p: 0.0, blur_p: 0.0}
model: {head: linear, zero_init_residual: false}
moco: {mechanism: distill, queue_size: 4096, temperature: 0.07}
optim:
  name: muon
  lr: 0.04
  base_batch_size: 128
  warmup_epochs: 0.3
  schedule: cosine_by_step
  weight_decay: 0.1
train: {batch_size: 128, epochs: 50, growth: [[0.5, 0.25], [0.75, 0.7]]}

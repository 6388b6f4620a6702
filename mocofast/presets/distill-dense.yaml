# `distill` for segmentation and detection: the teacher runs in every step, and teaches each patch.
augment: {min_area: 0.3, jitter_p: 0.0, grey_p: 0.0, blur_p: 0.0}
model: {head: linear, zero_init_residual: false}
moco: {mechanism: distill_dense}
optim:
  name: muon
  lr: 0.04
  base_batch_size: 128
  warmup_epochs: 0.3
  schedule: cosine_by_step
  weight_decay: 0.1
train: {batch_size: 128, epochs: 50}

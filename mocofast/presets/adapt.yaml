# Continue from `model.init` on your own images, with MoCo v3.
# New heads would wreck good weights. So they first train alone, and the backbone then moves slowly.
augment: {blur_p: 0.0}
model: {arch: auto, head_width: 1024, freeze_bn: true}
moco: {mechanism: v3, momentum: 0.9, momentum_schedule: cosine, dim: 256, bn_group_size: 256}
optim:
  name: adamw
  lr: 2.0e-3
  backbone_lr_scale: 0.05
  head_only_epochs: 1
  schedule: cosine_by_step
  weight_decay: 0.05
train: {epochs: 5}

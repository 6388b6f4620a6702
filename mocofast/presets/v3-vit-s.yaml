# MoCo v3 (Chen, Xie and He, 2021) with a ViT-S, on ImageNet.
augment: {min_area: 0.08, saturation: 0.2, blur_p: 1.0, second_blur_p: 0.1, second_solarize_p: 0.2}
model: {arch: vit_small, head_width: 4096}
moco:
  mechanism: v3
  momentum: 0.99
  momentum_schedule: cosine
  temperature: 0.2
  dim: 256
  bn_group_size: 4096
optim:
  name: adamw
  lr: 1.5e-4
  scale_lr: true
  warmup_epochs: 40
  schedule: cosine_by_step
  weight_decay: 0.1
train: {batch_size: 4096, epochs: 300}

# MoCo v3 (Chen, Xie and He, 2021) with a ResNet-50, on ImageNet.
augment: {saturation: 0.2, blur_p: 1.0, second_blur_p: 0.1, second_solarize_p: 0.2}
model: {head_width: 4096}
moco:
  mechanism: v3
  momentum: 0.99
  momentum_schedule: cosine
  temperature: 1.0
  dim: 256
  bn_group_size: 4096
optim:
  name: lars
  lr: 0.6
  scale_lr: true
  warmup_epochs: 10
  schedule: cosine_by_step
  weight_decay: 1.0e-6
train: {batch_size: 4096, epochs: 100}

# Fast-MoCo (Ci et al., 2022) with a ResNet-50, on ImageNet.
# The key encoder starts as a copy of the query encoder. The authors draw it independently.
augment: {interpolation: bicubic}
model: {head_width: 2048}
moco: {mechanism: fast_moco, momentum: 0.99, temperature: 1.0, dim: 2048, bn_group_size: 512}
optim:
  lr: 0.1
  base_batch_size: 512
  warmup_epochs: 1
  schedule: fast_moco
  constant_predictor_lr: true
  max_grad_norm: 1.0
train: {batch_size: 512, epochs: 100}

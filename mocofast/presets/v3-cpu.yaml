# MoCo v3 from scratch on small images, such as CIFAR-10's, for two CPU cores.
data: {image_size: 32}
augment: {blur_p: 0.0}
# At 32 px the strided shortcuts keep only the top left corner, so the blocks must start switched on.
model: {arch: resnet18, head_width: 512, zero_init_residual: false}
moco: {mechanism: v3, momentum: 0.9, temperature: 0.1, dim: 128, bn_group_size: 128}
# A small batch and a strong decay, or so short a run would leave the weights near their random start.
optim:
  lr: 0.15
  base_batch_size: 128
  warmup_epochs: 1
  schedule: cosine_by_step
  weight_decay: 1.0e-3
train: {batch_size: 128, epochs: 7}

# `fast` for small images, such as CIFAR-10's, on a CPU.
data: {image_size: 32}
augment: {blur_p: 0.0}
# So small a network learns sooner if the loss acts on its features directly.
model: {arch: resnet8, stem: cifar, head: none, zero_init_residual: false}
moco: {mechanism: v3_shuffled, symmetric: true, momentum: 0.9, temperature: 0.1, bn_group_size: 64}
optim:
  name: muon
  lr: 0.04
  base_batch_size: 128
  warmup_epochs: 0.3
  schedule: cosine_by_step
  weight_decay: 0.1
train: {batch_size: 128, epochs: 4, growth: [[0.5, 0.25], [0.75, 0.7]]}

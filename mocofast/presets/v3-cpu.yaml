# MoCo v3 from scratch on small images, such as CIFAR-10's, for two CPU cores.
data: {image_size: 32, backend: memory}
augment: {blur_p: 0.0}
model: {arch: resnet18, head_width: 1024}
moco: {mechanism: v3, momentum: 0.9, momentum_schedule: cosine, dim: 256, bn_group_size: 256}
optim: {name: adamw, lr: 2.0e-3, schedule: cosine_by_step, weight_decay: 0.05}
train: {epochs: 8}

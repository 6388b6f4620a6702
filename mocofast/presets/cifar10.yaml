# The authors' CIFAR-10 demo.
data: {image_size: 32}
augment:
  min_area: 0.08
  blur_p: 0.0
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
model: {arch: resnet18, stem: cifar, head: linear}
moco: {queue_size: 4096, momentum: 0.99, temperature: 0.1, bn_group_size: 64}
optim: {lr: 0.06, base_batch_size: 512, weight_decay: 5.0e-4}
train: {batch_size: 512}

# A CIFAR-10 run that two CPU cores can afford.
data: {image_size: 32}
augment: {blur_p: 0.0}
model: {arch: resnet18}
moco: {queue_size: 4096, momentum: 0.99, temperature: 0.1, bn_group_size: 128}
optim: {lr: 0.06, weight_decay: 5.0e-4}
train: {epochs: 15}

# `fast-cpu`'s recipe, scaled up to a ResNet-50 at 224 px. Its accuracy is measured only on a
# ResNet-18 at 32 px.
model: {head_width: 2048}
moco: {mechanism: v3_shuffled, symmetric: true, momentum: 0.99, temperature: 0.1, dim: 256}
optim:
  name: muon
  lr: 0.02
  warmup_epochs: 2
  schedule: cosine_by_step
  weight_decay: 0.1
train: {epochs: 50, growth: [[0.5, 0.25], [0.75, 0.7]]}

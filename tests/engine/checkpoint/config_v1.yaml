# Every key of format version 1, at its default. Stored runs hold these.
out: ''
data: {path: '', image_size: 224, backend: auto, color: auto, workers: null, order: random,
  max_pixels: 100000000, max_unusable: 0.01}
augment:
  min_area: 0.2
  flip_p: 0.5
  jitter_p: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey_p: 0.2
  grey_first: false
  blur_p: 0.5
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model: {arch: resnet50, stem: imagenet, head: mlp, init: ''}
moco: {mechanism: moco, queue_size: 65536, momentum: 0.999, temperature: 0.2, dim: 128,
  symmetric: false, bn_group_size: 32, shuffle_bn: true, bank_momentum: 0.5}
optim: {lr: 0.03, scale_lr: false, base_batch_size: 256, warmup_epochs: 0, schedule: cosine,
  momentum: 0.9, weight_decay: 0.0001, impl: auto}
train: {batch_size: 256, epochs: 200, seed: 0, precision: auto, kernels: auto, cuda_graph: null,
  log_every: 50, checkpoint_every: 1000, keep_checkpoints: 3, milestone_every: null,
  stop_at_step: null, max_bad_steps: 10, timeout_s: 1800}
monitor: {train: '', val: '', every: 1, features: pooled}

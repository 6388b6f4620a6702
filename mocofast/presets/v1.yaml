# MoCo v1 (He et al., 2019) on ImageNet.
augment: {jitter_p: 1.0, hue: 0.4, grey_first: true, blur_p: 0.0}
model: {head: linear}
moco: {temperature: 0.07}
optim: {schedule: steps}

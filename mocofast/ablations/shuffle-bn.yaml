# The paper's appendix: without the shuffle, the model cheats through BatchNorm.
shuffle-bn: {moco.shuffle_bn: true}
no-shuffle-bn: {moco.shuffle_bn: false}

# One run for each of the paper's claims, for small machines.
moco: {}
end-to-end: {moco.mechanism: end_to_end}
memory-bank: {moco.mechanism: memory_bank}
m0: {moco.momentum: 0.0}
no-shuffle-bn: {moco.shuffle_bn: false}

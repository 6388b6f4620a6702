# The paper's Figure 3: each mechanism against the number of negatives.
moco-k1024: {moco.queue_size: 1024}
moco-k4096: {moco.queue_size: 4096}
moco-k16384: {moco.queue_size: 16384}
moco-k65536: {moco.queue_size: 65536}
bank-k1024: {moco.mechanism: memory_bank, moco.queue_size: 1024}
bank-k4096: {moco.mechanism: memory_bank, moco.queue_size: 4096}
bank-k16384: {moco.mechanism: memory_bank, moco.queue_size: 16384}
bank-k65536: {moco.mechanism: memory_bank, moco.queue_size: 65536}
# End-to-end takes its negatives from the batch.
end-to-end-k256: {moco.mechanism: end_to_end, train.batch_size: 256, optim.scale_lr: true}
end-to-end-k512: {moco.mechanism: end_to_end, train.batch_size: 512, optim.scale_lr: true}
end-to-end-k1024: {moco.mechanism: end_to_end, train.batch_size: 1024, optim.scale_lr: true}

# The paper's table of the key encoder's momentum, at K = 4096.
m0: {moco.momentum: 0.0, moco.queue_size: 4096}
m0.9: {moco.momentum: 0.9, moco.queue_size: 4096}
m0.99: {moco.momentum: 0.99, moco.queue_size: 4096}
m0.999: {moco.momentum: 0.999, moco.queue_size: 4096}

"""MoCo: keys from a momentum encoder, negatives from a queue. The paper's Algorithm 1.

x_q, x_k = aug(x), aug(x)                         the loader; `training/batch.py` shuffles x_k
q = f_q(x_q)                                      `losses`
k = f_k(x_k).detach()                             `losses`
loss = cross_entropy([q.k, q.queue] / T, 0)       `losses`
loss.backward()                                   `training/step.py`
update(f_q.params)                                `kernels/optim/sgd.py`
f_k.params = m f_k.params + (1 - m) f_q.params    `kernels/optim/buffers.py`, in the same pass
enqueue(queue, k); dequeue(queue)                 `update`
"""

from typing import TYPE_CHECKING

from torch import Tensor

from mocofast.engine.methods.contrastive import Contrastive
from mocofast.engine.methods.method import Queue

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step, Update


class Moco(Contrastive):
    keys_from = "momentum encoder"
    negatives = "queue"

    def setup(self, images: int) -> None:
        self.queue = Queue(self.config.moco.queue_size, self.config.moco.dim)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        q = step.queries()
        k = step.keys()
        return {"info_nce": step.info_nce(q, k, self.queue)}

    def update(self, step: "Update") -> None:
        step.enqueue(self.queue, step.all_keys())

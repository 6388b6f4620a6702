"""How the processes of a job find each other, under `torchrun` or `srun`."""

import re
import time
from collections.abc import Mapping
from datetime import timedelta
from uuid import uuid4

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from mocofast.base.errors import TrainingError


def slurm_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return torchrun's variables (RANK, WORLD_SIZE and so on) for a task that `srun` started.

    The result is empty if RANK is already set, or if the process is not one of several `srun`
    tasks. The shell of an sbatch script is not such a task.
    """
    if "RANK" in environ or int(environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {}
    # "gpu[08-11,15],other" becomes "gpu08".
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environ["SLURM_STEP_NODELIST"]).split(",")[0]
    port = 20000 + int(environ["SLURM_JOB_ID"]) % 10000
    return {
        "RANK": environ["SLURM_PROCID"],
        "LOCAL_RANK": environ["SLURM_LOCALID"],
        "WORLD_SIZE": environ["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": environ.get("MASTER_ADDR", first_host),
        "MASTER_PORT": environ.get("MASTER_PORT", str(port)),
    }


def connect(backend: str, timeout_s: int) -> None:
    timeout = timedelta(seconds=timeout_s)
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    fresh = PrefixStore(agree_on_attempt(store, rank, size, timeout_s), store)
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=fresh)


def agree_on_attempt(store: Store, rank: int, size: int, timeout_s: int) -> str:
    """Return a name for this start of the job, which all ranks share and no earlier start has used.

    The name prefixes the keys in `store`. torchrun keeps its store across restarts, so without it a
    rank could dial a dead rank's old address and leave the rest waiting. torchrun's restart count
    cannot be the name, because it differs between nodes.
    """
    own = uuid4().hex
    if rank != 0:
        store.set(f"asking/{rank}", own)
        attempt = store.get(f"answer/{own}").decode()
        store.add(f"joined/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + timeout_s
    while store.add(f"joined/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TrainingError(f"Not all {size} ranks started within {timeout_s} s.")
        # A rank's request in the store may be left from an earlier attempt, so rank 0 keeps
        # answering until all ranks have joined.
        for other in range(1, size):
            question = store.get(f"asking/{other}").decode()
            store.set(f"answer/{question}", own)
        time.sleep(0.05)
    return own

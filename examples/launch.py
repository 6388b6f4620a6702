#!/usr/bin/env python3
"""A wrapper for torchrun that takes the same arguments, but exits with the status of its ranks.

torchrun itself turns every failure into status 1. A scheduler then cannot tell a mistake in the
input (2) or a stop on request (75) from a crash (1).
"""

import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main as torchrun

FAILED, MISUSED, STOPPED = 1, 2, 75


def launch() -> int:
    try:
        torchrun()
    except SignalException:  # torchrun has passed the signal on, and has waited for the ranks.
        return STOPPED
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        statuses = {failure.exitcode for failure in error.failures.values()}
        if MISUSED in statuses:
            return MISUSED
        # Once one rank has ended, torchrun sends the others SIGTERM. That shows as 143 or -15.
        has_stopped = STOPPED in statuses and statuses <= {STOPPED, 143, -15}
        return STOPPED if has_stopped else FAILED
    return 0


if __name__ == "__main__":
    sys.exit(launch())

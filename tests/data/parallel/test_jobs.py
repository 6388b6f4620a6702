import os
import signal
import time

import pytest

from mocofast import UsageError
from mocofast.data.parallel.jobs import map_jobs


def test_jobs_run_side_by_side_and_come_back_in_order(tmp_path):
    def meet(job):
        (tmp_path / str(job)).touch()
        deadline = time.monotonic() + 60
        while job == 0 and not (tmp_path / "3").exists():  # It needs another worker to go on.
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return job

    assert list(map_jobs(meet, range(20), workers=2)) == list(range(20))


def test_an_error_or_a_killed_worker_ends_the_others_at_once():
    def fail(job):
        if job == "refuse":
            raise UsageError("refused")
        if job == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    for job, cause in ("refuse", "refused"), ("die", "was killed"):
        with pytest.raises(UsageError, match=cause):
            list(map_jobs(fail, [job, "sleep"], workers=2))

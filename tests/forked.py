"""A command whose one pipe a test can watch and close, as a terminal would."""

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.fork_server import SERVER, inherit, inheritance
from tests.support import environment, free_port


def _run(words, inherited, pipe, prelude):
    inherit(*inherited)
    for descriptor in (1, 2):
        os.dup2(pipe.fileno(), descriptor)
    pipe.close()
    exec(prelude)
    from mocofast.cli import main

    sys.exit(main(words))


class Forked:
    """A command in a process group of its own. Both of its output streams go to one pipe."""

    def __init__(self, words, prelude="", **variables):
        self.pipe, its_end = SERVER.Pipe(duplex=False)
        arguments = [*map(str, words)], inheritance(environment(**variables)), its_end, prelude
        self._process = SERVER.Process(target=_run, args=arguments)
        self._process.start()
        its_end.close()
        os.set_blocking(self.pipe.fileno(), False)
        self.pid, self._output = self._process.pid, b""

    @classmethod
    def ranks(cls, commands, prelude=""):
        if len(commands) == 1:
            return [cls(commands[0], prelude)]
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job["WORLD_SIZE"] = str(len(commands))
        return [cls(words, prelude, RANK=str(n), **job) for n, words in enumerate(commands)]

    @property
    def output(self):
        with suppress(BlockingIOError):
            while not self.pipe.closed and (part := os.read(self.pipe.fileno(), 1 << 16)):
                self._output += part
        return self._output.decode(errors="replace")

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self._process.is_alive() or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def steps(self):
        return len(re.findall(r"^step \d", self.output, re.MULTILINE))

    def others_in_group(self):
        """Its living descendants."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group, *_ = stat.read_text().rpartition(")")[2].split()
                if int(group) == self.pid != int(stat.parent.name) and state != "Z":
                    found.append(int(stat.parent.name))
        return sorted(found)

    def status(self):
        """A hang fails, and so does a process that it leaves behind."""
        deadline, steps = time.monotonic() + 120, self.steps()
        while self._process.is_alive() or self.others_in_group():
            if self.steps() > steps:
                deadline, steps = time.monotonic() + 120, self.steps()
            if time.monotonic() > deadline:
                os.killpg(self.pid, 9)
                raise AssertionError(f"It hangs.\n{self.output}")
            time.sleep(0.01)
        return self._process.exitcode

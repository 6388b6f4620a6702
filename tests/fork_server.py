"""Real processes that start in a moment, from a server that has already imported torch.

They always have Triton's interpreter on where there is no GPU, and skip Python's own shutdown.
A test of a command's imports or of its exit needs a fresh process instead.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

from mocofast.engine.models import resnet
from mocofast.engine.training import monitor
from tests.quick_interpreter import patch_once_a_launch
from tests.small_networks import follow_ours

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "mocofast.cli",
        "mocofast.engine.training.trainer",
        "torch.utils.tensorboard",
        "torch._dynamo",
        "timm",
        "tests.support",
    ]
)


def inheritance(variables):
    """What a child takes from its test, and not from the server."""
    return variables, os.getcwd(), dict(resnet.ARCHITECTURES), monitor.MOST_IMAGES


def inherit(variables, folder, architectures, measured_images):
    gc.freeze()  # Walking the server's objects would copy their pages.
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    os.fsync = os.fdatasync = lambda file: None  # As in conftest.py.
    os.environ.update(variables)
    os.chdir(folder)
    resnet.ARCHITECTURES.update(architectures)
    monitor.MOST_IMAGES = measured_images
    follow_ours()
    patch_once_a_launch()


def _run(words, inherited, streams):
    inherit(*inherited)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    option, what, *sys.argv[1:] = words
    if option == "-c":
        exec(what, {})
    else:
        sys.modules.pop(what, None)
        runpy.run_module(what, run_name="__main__")


class WarmPython:
    """`python -m MODULE ...` or `python -c CODE`, with as much of `Popen` as the tests use."""

    def __init__(self, words, variables):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("output", "errors")]
        for stream in self._streams:
            stream.touch()
        arguments = words, inheritance(variables), self._streams
        self._process = SERVER.Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        with self._folder:
            return [stream.read_text() for stream in self._streams]

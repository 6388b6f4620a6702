import os
import time

import pytest

from mocofast.bench.profile import profiler, remedies, stages
from mocofast.data import loader
from mocofast.data.backends import backend
from mocofast.data.store.clients import Local


class Machine:
    """Its clock moves only by these costs, in seconds, so that the real load cannot matter."""

    an_open, a_byte, a_pixel, a_png, a_decode, cores = 0, 0, 0, 0, 0, 1

    def __init__(self):
        self.now, self._sharing = 0.0, 1

    def spend(self, seconds):
        self.now += seconds / self._sharing

    def in_processes(self, function, items, workers):
        for item in items:
            self._sharing = max(1, workers)
            result, self._sharing = function(item), 1
            yield result


@pytest.fixture
def machine(monkeypatch):
    machine, open_file, read, decode = Machine(), os.open, Local.read, backend.read_picture

    def opening(path, *args, **options):
        machine.spend(machine.an_open * str(path).endswith((".jpg", ".png")))
        return open_file(path, *args, **options)

    def reading(*args):
        data = read(*args)
        machine.now += machine.a_byte * len(data)  # Workers share the link.
        return data

    def decoding(data, *args):
        picture = decode(data, *args)
        machine.spend(machine.a_decode + machine.a_png * data.startswith(b"\x89PNG"))
        machine.spend(machine.a_pixel * picture.pixels[..., 0].size)
        return picture

    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(Local, "read", reading)
    monkeypatch.setattr(backend, "read_picture", decoding)
    monkeypatch.setattr(time, "sleep", machine.spend)
    monkeypatch.setattr("mocofast.bench.timing.clock", lambda: machine.now)
    monkeypatch.setattr(remedies, "available_cores", lambda: machine.cores)
    monkeypatch.setattr(profiler, "_other_loaders", lambda *args: [])
    for module in (loader, stages):
        monkeypatch.setattr(module, "map_in_processes", machine.in_processes)
    return machine


@pytest.fixture(autouse=True)
def stay_interpreted(monkeypatch):
    """The command unsets the variable for its own process, which here is pytest's."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")

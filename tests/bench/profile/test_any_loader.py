import time

import pytest
import torch
from torch.utils.data import DataLoader

import mocofast
from mocofast.bench.profile import any_loader


class Clocks:
    wall = cpu = 0.0

    def spend(self, wall, cpu=0):
        self.wall, self.cpu = self.wall + wall, self.cpu + cpu


class Costly(torch.utils.data.Dataset):
    """What a worker spends never reaches these clocks, so workers seem to hide all of it."""

    def __init__(self, clocks, *cost):
        self.clocks, self.cost = clocks, cost

    def __len__(self):
        return 12

    def __getitem__(self, number):
        self.clocks.spend(*self.cost)
        return torch.zeros(2)


@pytest.fixture
def clocks(monkeypatch):
    clocks = Clocks()
    monkeypatch.setattr("mocofast.bench.timing.clock", lambda: clocks.wall)
    monkeypatch.setattr(time, "perf_counter", lambda: clocks.wall)
    monkeypatch.setattr(time, "process_time", lambda: clocks.cpu)
    monkeypatch.setattr(any_loader, "available_cores", lambda: 2)
    return clocks


@pytest.mark.parametrize(
    ("cost", "bottleneck", "flags"),
    [
        ((1, 0.1), "reading", ["num_workers=4", ""]),
        ((1, 0.9), "decoding", ["num_workers=2"]),
        ((0.01, 0.01), "step", []),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_slow_part_is_named_and_more_workers_are_tried(clocks, cost, bottleneck, flags):
    loader = DataLoader(Costly(clocks, *cost), batch_size=4)
    found = mocofast.profile_loader(loader, step=lambda batch: clocks.spend(1), batches=2)
    assert found["bottleneck"] == bottleneck and loader.num_workers == 0
    assert [remedy["flags"] for remedy in found["remedies"]] == flags
    ms = {stage["stage"]: stage["ms"] for stage in found["stages"]}
    assert ms["together"] == pytest.approx(1000 + 4000 * cost[0])
    assert not flags or found["remedies"][0]["gain"] == pytest.approx(5)


def test_any_iterable_will_do(clocks):
    def batches():
        while True:
            yield clocks.spend(2)

    assert mocofast.profile_loader(batches(), lambda _: clocks.spend(1))["bottleneck"] == "loader"


@pytest.mark.parametrize("loader", [[], iter([1, 2])], ids=["empty", "used up"])
def test_a_loader_with_no_batches_is_refused(loader):
    with pytest.raises(mocofast.UsageError, match="no batch"):
        mocofast.profile_loader(loader)

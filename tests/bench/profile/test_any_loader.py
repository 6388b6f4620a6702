import time

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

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


@pytest.mark.slow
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
    assert ("could not be timed apart" in found["advice"]) == (bottleneck == "decoding")
    ms = {stage["stage"]: stage["ms"] for stage in found["stages"]}
    assert ms["together"] == pytest.approx(1000 + 4000 * cost[0])
    assert not flags or found["remedies"][0]["gain"] == pytest.approx(5)


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: ConcatDataset([Subset(d, [3, 1]), d])], ids=["plain", "wrapped"]
)
@pytest.mark.parametrize(("decoding", "augmentation"), [(1, 3), (3, 1)])
def test_augmentation_is_timed_apart_from_decoding(
    clocks, images, monkeypatch, wrap, decoding, augmentation
):
    def decode(path):
        clocks.spend(decoding, decoding)

    def augment(image):
        clocks.spend(augmentation, augmentation)
        return torch.zeros(2)

    monkeypatch.setattr(any_loader, "available_cores", lambda: 0)
    dataset = ImageFolder(images, augment, loader=decode)
    found = mocofast.profile_loader(DataLoader(wrap(dataset), 4), lambda _: clocks.spend(1))
    ms = {stage["stage"]: stage["ms"] for stage in found["stages"]}
    assert [ms[stage] / 4000 for stage in ("reading", "decoding", "augmentation")] == [
        0,
        decoding,
        augmentation,
    ]
    assert found["bottleneck"] == ("decoding" if decoding > augmentation else "augmentation")
    assert dataset.transform is augment and "could not be timed" not in found["advice"]


@pytest.mark.parametrize("compose", [transforms.Compose, v2.Compose])
def test_the_slowest_transform_of_a_compose_is_named(clocks, images, monkeypatch, compose):
    class Warp:
        def __call__(self, image):
            clocks.spend(3, 3)

    def crop(image):
        clocks.spend(1, 1)
        return torch.zeros(2)

    monkeypatch.setattr(any_loader, "available_cores", lambda: 0)
    dataset = ImageFolder(images, compose([Warp(), crop]), loader=lambda path: None)
    found = mocofast.profile_loader(DataLoader(dataset, 4), lambda _: clocks.spend(1))
    assert "Warp takes 75% of the augmentation." in found["advice"]
    assert dataset.transform.transforms[1] is crop


def test_any_iterable_will_do(clocks):
    def batches():
        while True:
            yield clocks.spend(2)

    assert mocofast.profile_loader(batches(), lambda _: clocks.spend(1))["bottleneck"] == "loader"


@pytest.mark.parametrize("loader", [[], iter([1, 2])], ids=["empty", "used up"])
def test_a_loader_with_no_batches_is_refused(loader):
    with pytest.raises(mocofast.UsageError, match="no batch"):
        mocofast.profile_loader(loader)

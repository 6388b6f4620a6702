"""A start resolves its config once, and opens what that names once."""

import sys
from collections import Counter

import pytest
import torch
from PIL import Image

import mocofast
from mocofast.data.index import cache
from mocofast.data.readers import contents
from mocofast.engine.config import Config
from mocofast.engine.training.settings import Request
from mocofast.engine.weights import loading
from tests.engine.steps import ALONE
from tests.forked import Forked
from tests.support import cli, flags, newest, tiny

START = {"train.stop_at_step": 0, "log.to": ()}


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of these functions, in whichever module has imported them."""
    counted = Counter()
    for real in loading.load_pretrained, contents.locate, cache.open_index:

        def count(*args, real=real, **keywords):
            counted[real.__name__] += 1
            return real(*args, **keywords)

        for name, module in list(sys.modules.items()):
            if name.startswith("mocofast.") and vars(module).get(real.__name__) is real:
                monkeypatch.setattr(module, real.__name__, count)
    return counted


@pytest.fixture(scope="module")
def grey_run(images, tmp_path_factory):
    run = tmp_path_factory.mktemp("grey") / "run"
    mocofast.pretrain(tiny(images, run, START | {"data.channels": 1}))
    return run


@pytest.mark.parametrize("has_head", [True, False], ids=["v2", "adapt"])
def test_a_start_loads_the_weights_once_and_finds_the_dataset_once(
    images, grey_run, tmp_path, calls, has_head
):
    init = grey_run if has_head else tmp_path / "bare.pt"
    torch.save(mocofast.load_backbone(grey_run).state_dict(), tmp_path / "bare.pt")
    keys = {"data.path": images, "data.image_size": 32, "data.workers": 0, "model.init": init}
    config = Config().override(START | keys | {"out": tmp_path / "run"})
    for _ in "a new run", "its resume":
        calls.clear()
        mocofast.pretrain(config)
        assert calls == {"load_pretrained": 1, "locate": 1, "open_index": 1}
    assert newest(tmp_path / "run")["history"]["preset"] == ("" if has_head else "adapt")


def test_only_the_users_keys_are_named_in_the_final_config(images, grey_run):
    keys = {"data.path": str(images), "model.init": str(grey_run), "data.workers": 0}
    config = Request(Config().override(keys), ALONE).resolve()
    assert (config.model.arch, config.data.channels) == ("resnet18", 1)
    assert list(config.augment.mean) == list(newest(grey_run)["config"]["augment"]["mean"])
    assert config.train.batch_size == 16 and config.named == keys


def test_each_rank_keeps_its_own_count_of_workers(images, tmp_path):
    note = f"""
from mocofast.engine.training.loop import Loop
def run(self, *steps, real=Loop.run):
    workers = self.config.data.workers, self.loader.settings.workers
    with open({str(tmp_path)!r} + "/" + str(self.ranks.rank), "w") as file:
        file.write(str(workers))
    return real(self, *steps)
Loop.run = run
"""
    for counts in (0, 1), (2, 0):  # A new run, and its resume.
        keys = ({"train.stop_at_step": 0, "data.workers": count} for count in counts)
        jobs = [["pretrain", *flags(images, tmp_path / "run", each)] for each in keys]
        assert [rank.status() for rank in Forked.ranks(jobs, note)] == [0, 0]
        assert [(tmp_path / rank).read_text() for rank in "01"] == [str((n, n)) for n in counts]


def test_a_preview_shows_the_views_of_the_run_that_its_weights_would_start(
    images, grey_run, tmp_path
):
    def sheet(name, *words):
        out = tmp_path / f"{name}.png"
        common = f"--data.path={images}", "--data.image_size=32", "--data.workers=0"
        cli("data", "preview", *common, f"--out={out}", *words)
        return Image.open(out).tobytes()

    torch.save(mocofast.load_backbone(grey_run).state_dict(), tmp_path / "bare.pt")
    stated = sheet("stated", "--preset=adapt", "--data.channels=1")  # It needs no weights.
    assert sheet("derived", f"--model.init={tmp_path}/bare.pt") == stated != sheet("plain")


def test_a_run_reads_its_own_copy_of_an_index_that_cannot_be_linked(images, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr("os.link", refuse)
    index = Request(tiny(images), ALONE).index
    pinned = index.pin(tmp_path / "index.pt")
    assert pinned.file == tmp_path / "index.pt" and pinned.name(7) == index.name(7)

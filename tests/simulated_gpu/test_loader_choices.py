"""Which loader a run takes on a GPU, and the tuning of DALI's decoder, on the simulated device."""

import json
import re

import pytest

import mocofast
from mocofast.engine.training.monitor import KnnMonitor
from mocofast.engine.training.tuning import decoder
from tests.simulated_gpu.device import simulated_gpu
from tests.support import assert_same_tensors, newest, tiny

DaliBackend = pytest.importorskip("mocofast.data.backends.dali").DaliBackend
SMALL = {"train.batch_size": 4, "moco.bn_group_size": 2, "data.image_size": 16}
SMALL |= {"train.kernels": "torch", "train.cuda_graph": True}
UNCACHED = SMALL | {"data.memory_gb": 0}


@pytest.fixture
def start(images, tmp_path, monkeypatch, capsys):
    """Trains up to a step, and returns what the run has chosen and what it has printed."""

    def train(name, stop, keys):
        with simulated_gpu():
            mocofast.pretrain(tiny(images, tmp_path / name, keys | {"train.stop_at_step": stop}))
        return json.loads((tmp_path / name / "loader.json").read_text()), capsys.readouterr().err

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("mocofast.engine.training.cuda_graph._WARM_UP_CALLS", 1)
    return train


@pytest.fixture
def searching(monkeypatch):
    monkeypatch.setattr(decoder, "INTERPRETED", False)
    monkeypatch.setattr(decoder, "available_cores", lambda: 16)
    monkeypatch.setattr(decoder, "_WARM_UP_STEPS", 1)
    monkeypatch.setattr(decoder, "_TIMED_STEPS", 1)


def verdicts(output):
    return re.findall(r"tuning: decoder(?:'s)? (.*?):", output)


@pytest.mark.slow
def test_the_images_stay_on_the_gpu_or_else_on_the_host_or_else_are_decoded_each_time(
    start, monkeypatch
):
    chosen, output = start("gpu", 1, SMALL)
    assert chosen["backend"] == "memory" and "and in each GPU's" in output
    monkeypatch.setattr("mocofast.engine.image_cache.room_on_gpu", lambda *_: 1000)
    chosen, output = start("host", 1, SMALL)
    assert chosen["backend"] == "cpu" and "kept in the node's memory:" in output
    chosen, output = start("neither", 1, UNCACHED)
    assert chosen["backend"] == "dali" and "decoded in every epoch" in output


@pytest.mark.slow
def test_a_resume_keeps_its_backend_and_its_bits_whatever_memory_it_has(start, tmp_path):
    for first, later, backend in (SMALL, UNCACHED, "memory"), (UNCACHED, SMALL, "dali"):
        start(f"{backend} whole", 3, first)
        start(backend, 1, first)
        chosen, _ = start(backend, 3, {"data.memory_gb": None} | later)
        assert chosen["backend"] == backend
        runs = tmp_path / backend, tmp_path / f"{backend} whole"
        assert_same_tensors(*(newest(run)["tensors"] for run in runs))


@pytest.mark.usefixtures("searching")
def test_the_fastest_decoder_wins_and_later_runs_go_on_with_the_search(start, monkeypatch):
    def seconds(self, loader):
        chosen = loader.settings.decoder
        return 1 + abs(chosen.hardware_share - 0.35) + abs(chosen.threads - 8) / 10

    monkeypatch.setattr(decoder.DecoderTuner, "seconds_a_step", seconds)
    monkeypatch.setattr(decoder, "find_fault", lambda *_: None)
    with monkeypatch.context() as hurried:
        hurried.setattr(decoder, "START_UP_BUDGET_S", 0)
        first, output = start("first", 1, UNCACHED)
    assert verdicts(output) == ["hardware_share = 0.65 won"]
    second, output = start("second", 1, UNCACHED)
    assert verdicts(output) == [
        *("hardware_share = 0.35 won", "hardware_share = 0.12 lost", "only_the_crops = False lost"),
        *("threads = 16 lost", "threads = 8 won", "threads = 4 lost"),
    ]
    assert second["decoder"] == {"hardware_share": 0.35, "threads": 8, "only_the_crops": True}
    assert "35% in hardware, 8 threads, only the crops' region" in output
    for name, stop, wanted in ("first", 2, first), ("third", 1, second):
        chosen, output = start(name, stop, UNCACHED)
        assert chosen == wanted and not verdicts(output)


@pytest.mark.slow
@pytest.mark.usefixtures("searching")
def test_real_trials_drop_a_wrong_decoder_and_leave_no_trace_in_the_run(
    start, tmp_path, monkeypatch
):
    def mirror_regions(self, batch, decode=DaliBackend.decode_views):
        is_wrong = self.settings.decoder.only_the_crops
        return [views.flip(3) if is_wrong else views for views in decode(self, batch)]

    monkeypatch.setattr(DaliBackend, "decode_views", mirror_regions)
    monkeypatch.setattr(decoder, "START_UP_BUDGET_S", 0)
    chosen, output = start("tuned", 2, UNCACHED)
    assert re.search(r"only the crops' region dropped: its average pixel is off", output)
    assert len(verdicts(output)) == 2 and not chosen["decoder"]["only_the_crops"]
    monkeypatch.setattr(decoder, "INTERPRETED", True)
    start("untuned", 2, UNCACHED)
    assert_same_tensors(*(newest(tmp_path / run)["tensors"] for run in ("tuned", "untuned")))


def test_the_monitor_keeps_small_images_on_the_host(start, val_images, monkeypatch):
    def measure(monitor, *args, real=KnnMonitor.measure):
        loaders.extend(each.loader for each in (monitor.sets.train, monitor.sets.val))
        return real(monitor, *args)

    loaders = []
    monkeypatch.setattr(KnnMonitor, "measure", measure)
    sets = {"monitor.train": val_images, "monitor.val": val_images}
    start("run", 0, SMALL | sets | {"data.image_size": 32})
    kept = [(each.settings.backend, each.cache.bytes_used) for each in loaders]
    assert kept == [("cpu", 37 * 40 * 56 * 3)] * 2

import gc
import os
import shutil
import signal

import pytest
import torch

# Before Triton is imported. With a GPU the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
# One thread everywhere, since the thread count changes the last bits of a sum.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# By default the collector walks the objects of torch and its like so often that it shows.
gc.set_threshold(100_000)
# It guards against a power cut, which no test has, and each call waits for the disk.
os.fsync = os.fdatasync = lambda file: None


def pytest_collection_finish():
    gc.freeze()  # The tuner's own collections would walk all that has been imported.


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    from tests.quick_interpreter import patch_once_a_launch

    patch_once_a_launch()


@pytest.fixture(scope="session", autouse=True)
def private_index_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def tmp_path(tmp_path):
    """Checkpoints are large, so nothing is left behind."""
    yield tmp_path
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    from mocofast.data.tools.synthetic import write_patterns

    return write_patterns(tmp_path_factory.mktemp("images"), 100, (40, 56), seed=0)


@pytest.fixture(scope="session")
def val_images(tmp_path_factory):
    from mocofast.data.tools.synthetic import write_patterns

    return write_patterns(tmp_path_factory.mktemp("val"), 37, (40, 56), seed=1)


@pytest.fixture(scope="session", autouse=True)
def cheap_runs():
    """ResNet-18 has half its blocks and a quarter of its width, and a run measures few images.

    That holds in forked processes too, but not in fresh ones. Gives what they really are.
    """
    from mocofast.engine.models.resnet import ARCHITECTURES
    from mocofast.engine.training import monitor
    from tests.small_networks import follow_ours

    real = ARCHITECTURES["resnet18"], monitor.MOST_IMAGES
    ARCHITECTURES["resnet18"] = real[0]._replace(depths=(1, 1, 1, 1), width=0.25)
    monitor.MOST_IMAGES = 16
    follow_ours()
    return real


@pytest.fixture
def real_resnet(cheap_runs, monkeypatch):
    """For a test against another library's ResNet-18, a stored one, or a fresh process's."""
    from mocofast.engine.models.resnet import ARCHITECTURES

    monkeypatch.setitem(ARCHITECTURES, "resnet18", cheap_runs[0])


@pytest.fixture
def all_blocks(monkeypatch):
    """The narrow ResNet-18 at its real depth."""
    from mocofast.engine.models.resnet import ARCHITECTURES

    deep = ARCHITECTURES["resnet18"]._replace(depths=(2, 2, 2, 2))
    monkeypatch.setitem(ARCHITECTURES, "resnet18", deep)


@pytest.fixture
def whole_sample(cheap_runs, monkeypatch):
    monkeypatch.setattr("mocofast.engine.training.monitor.MOST_IMAGES", cheap_runs[1])


@pytest.fixture(autouse=True)
def same_interpreter(monkeypatch):
    """Some commands set or unset the variable, and Triton reads it again in later imports."""
    monkeypatch.setenv("TRITON_INTERPRET", os.environ.get("TRITON_INTERPRET", ""))


@pytest.fixture(scope="session")
def runs_folder(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("trained"))
    shutil.rmtree(folder)


@pytest.fixture
def trained(request, images, runs_folder):
    """A run folder after four steps, which tests share and must not change."""
    import mocofast
    from mocofast.engine.models.resnet import ARCHITECTURES
    from tests.support import tiny

    if "real_resnet" in request.fixturenames:
        request.getfixturevalue("real_resnet")
    if not (out := runs_folder / str(ARCHITECTURES["resnet18"].width)).exists():
        mocofast.pretrain(tiny(images, out, {"train.stop_at_step": 4, "train.checkpoint_every": 2}))
    return out


@pytest.fixture
def three_steps(images, tmp_path):
    from tests.support import three_comparable_steps

    return three_comparable_steps(images, tmp_path / "calm")

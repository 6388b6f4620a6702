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


@pytest.fixture(scope="session")
def trained(images, tmp_path_factory):
    """A run folder after four steps. Tests must not change it."""
    import mocofast
    from tests.support import tiny

    out = tmp_path_factory.mktemp("trained")
    changes = {"train.stop_at_step": 4, "train.checkpoint_every": 2}
    mocofast.pretrain(tiny(images, out, changes))
    yield out
    shutil.rmtree(out)


@pytest.fixture
def narrow(monkeypatch):
    """ResNet-18 with a sixteenth of its weights, here and in forked processes."""
    from mocofast.engine.models.resnet import ARCHITECTURES

    monkeypatch.setitem(ARCHITECTURES, "resnet18", ARCHITECTURES["resnet18"]._replace(width=0.25))


@pytest.fixture
def three_steps(images, narrow, tmp_path):
    from tests.support import three_comparable_steps

    return three_comparable_steps(images, tmp_path / "calm")

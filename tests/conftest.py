import os
import shutil
import signal

import pytest
import torch

# Before Triton is imported. With a GPU the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# One thread everywhere, since the thread count changes the last bits of a sum.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture(scope="session")
def three_steps(trained, tmp_path_factory):
    """Config keys for a run whose weights can be compared. Its learning rate changes each step.

    An input within rounding of zero may take either side of a ReLU. In a small random ResNet,
    each such tie moves the gradient by about 1%, and two correct runs are soon 10% apart.
    So this run starts with BN shifts that keep most inputs away from zero.
    """
    from tests.support import newest

    content, path = newest(trained), tmp_path_factory.mktemp("calm") / "weights.pt"
    weights = {n: t for n, t in content["tensors"].items() if n.startswith("query.")}
    for name, tensor in weights.items():
        if ".backbone." in name and name.endswith(".bias"):
            tensor.fill_(3)
    torch.save(content | {"tensors": weights}, path)
    yield {
        "model.init": path,
        "moco.momentum": 0.5,
        "optim.lr": 0.003,
        "optim.warmup_epochs": 1,
        "data.backend": "cpu",
        "train.stop_at_step": 3,
    }
    path.unlink()

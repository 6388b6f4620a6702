import pytest
import torch

from mocofast.data import loader
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.config import DataConfig
from mocofast.data.sources.index import open_index

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "memory", "nvjpeg", "dali", "dali+fused"])
def open_loader(request, monkeypatch):
    """Each backend. `nvjpeg` runs all of its own code, on torchvision's CPU decoder."""
    backend, _, color = request.param.partition("+")
    if backend == "nvjpeg":
        monkeypatch.setattr(loader, "resolve", lambda config, device: (config, []))
    elif reason := why_unavailable(backend, CPU):
        pytest.skip(reason)

    def build(path, **settings):
        config = DataConfig(
            **{"image_size": 32, "workers": 0, **settings}, backend=backend, color=color or "auto"
        )
        return loader.Loader(open_index(path), config, CPU)

    return build

from dataclasses import replace

import pytest
import torch

from mocofast.data.backends.choice import choose_loader, why_unavailable
from mocofast.data.cache.shared import SharedImages
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from tests.data.servers import web_server

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "cpu, cached", "memory", "nvjpeg", "dali"])
def open_loader(request):
    """Each backend. `nvjpeg` runs all of its own code, on torchvision's CPU decoder."""
    backend = request.param.removesuffix(", cached")
    if backend != "nvjpeg" and (reason := why_unavailable(backend, CPU)):
        pytest.skip(reason)

    def build(path, **keys):
        keys = {"workers": 0, **keys}
        if backend == "nvjpeg":
            config = DataConfig(**keys | {"color": "fused"})
            return Loader(open_index(path), replace(choose_loader(config, CPU), backend=backend))
        source, is_cached = open_index(path), request.param in ("cpu, cached", "memory")
        cache = SharedImages.create(len(source), 1 << 30) if is_cached else None
        return Loader(source, choose_loader(DataConfig(**keys, backend=backend), CPU), cache)

    return build


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path / "served") as handler:
        yield handler


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("mocofast.base.outages.LISTING_S", 0.4)
    monkeypatch.setattr("mocofast.base.outages.HICCUP_S", 0.1)

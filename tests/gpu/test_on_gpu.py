import pytest
import torch
import torch.nn.functional as F

import mocofast
from mocofast.data.backends.choice import choose_loader, why_unavailable
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.cuda_graph import captured
from mocofast.engine.training.step import TrainStep
from mocofast.kernels import dispatch, ema_update_, queue_info_nce
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.dispatch import INTERPRETED
from tests.support import assert_same_training, cli, mean_error, tiny, two_views

GPU = torch.device("cuda", 0)


# Triton's interpreter takes a minute for each run, so the simulated device has one such test.
KERNELS = "torch" if INTERPRETED else "triton"


@pytest.mark.simulated
@pytest.mark.parametrize("mechanism", ["moco", "end_to_end", "memory_bank"])
def test_the_graph_gives_the_eager_steps_numbers(images, three_steps, tmp_path, mechanism):
    def train(name, changes):
        shared = {"moco.mechanism": mechanism, "train.kernels": KERNELS, **three_steps}
        mocofast.pretrain(tiny(images, tmp_path / name, shared | changes))
        return tmp_path / name

    start = train("start", {"train.stop_at_step": 0, "train.cuda_graph": False})
    eager, graph = (train(str(flag), {"train.cuda_graph": flag}) for flag in (False, True))
    assert_same_training(graph, eager, start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_step_follows_plain_torch_and_never_waits(dtype):
    config, ranks = tiny(changes={"data.image_size": 64}), Ranks(GPU)
    make_batch = BatchMaker(config, ranks, 100)
    batch = make_batch(make_batch.random_views(), 0)

    def update(dtype, optimizer, kernels=()):
        step = TrainStep(config, Runtime(ranks, dtype, frozenset(kernels), optimizer), 100)
        step.tensors()["loss_scale"].fill_(16)
        before = step.encoders["query"].weights.clone()
        step(batch)
        return step, step.encoders["query"].weights.double() - before

    exact, plain = update(torch.float64, "torch")[1], update(dtype, "torch")[1]
    step, fused = update(dtype, "fused", dispatch.KERNELS)
    # No update at all would be 100% off.
    allowed = 0.01 + 1.25 * (plain - exact).norm() / exact.norm()
    assert (fused - exact).norm() / exact.norm() < min(allowed, 0.75)

    torch.cuda.set_sync_debug_mode("error")
    try:
        step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.meters.read().good_steps == 2


@pytest.mark.simulated
def test_a_captured_momentum_update_outlives_its_cache_and_takes_any_pair():
    def randn(*shape):
        return torch.randn(shape).to(GPU)

    keys, queries = [randn(5000), randn(4, 6)], [randn(5000), randn(6, 4).T]
    with captured(lambda: ema_update_(keys, queries, 0.5)) as replay:
        others = [randn(3) for _ in range(70)]
        for other in others:
            ema_update_([other], [other], 0.5)
        wanted = [(key + query).cpu() / 2 for key, query in zip(keys, queries, strict=True)]
        replay()
        torch.testing.assert_close([key.cpu() for key in keys], wanted)


@pytest.mark.simulated
def test_a_momentum_update_can_be_captured_on_its_first_call():
    key, query = torch.zeros(4321, device=GPU), torch.ones(4321, device=GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        ema_update_([key], [query], 0.75)
    key.zero_()
    graph.replay()
    assert set(key.tolist()) == {0.25}


@pytest.mark.simulated
@pytest.mark.parametrize("backend", ["dali", "nvjpeg", "cpu", "memory"])
def test_streamed_views_match_the_hosts(images, backend):
    if reason := why_unavailable(backend, GPU):
        pytest.skip(reason)
    index, sampler = (
        open_index(images),
        Sampler(count=100, batch_size=16, groups=two_views(size=64)),
    )
    plans = [sampler.plan(step) for step in range(8)]
    host = Loader(index, choose_loader(DataConfig(image_size=64), torch.device("cpu")))
    kernels = frozenset(() if INTERPRETED else dispatch.KERNELS)
    config = DataConfig(image_size=64, backend=backend, workers=2)
    loader = Loader(index, choose_loader(config, GPU, kernels))
    streamed = [views.pixels.cpu() for views in loader.stream(sampler.plan, range(8))]
    for views, plan in zip(streamed, plans, strict=True):
        assert mean_error(views, host.load(plan).pixels) < 2


def test_the_loss_takes_under_16_mb():
    q, k, queue = (
        F.normalize(torch.randn(n, 128, device=GPU)).bfloat16() for n in (256, 256, 65536)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    queue_info_nce(q.requires_grad_(), k, queue, 0.2).backward()
    assert torch.cuda.max_memory_allocated() - before < 16e6


def test_batch_norm_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of free GPU memory")
    x = torch.randn(2688, 112, 112, 64, device=GPU, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    scale, shift = torch.ones(64, device=GPU), torch.zeros(64, device=GPU)
    y = batch_norm_relu(Branch(x, scale, shift), 32, in_triton=True)[0].main
    wanted = F.batch_norm(x[-32:].float(), None, None, training=True).relu()
    torch.testing.assert_close(y[-32:].float(), wanted, atol=1e-2, rtol=1e-2)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "mode", [["knn"], ["linear", "--epochs=1"], ["finetune", "--epochs=1"]], ids=str
)
def test_evaluation_counts_every_image(trained, images, val_images, mode):
    sets = "--train", images, "--val", val_images, "--workers=1"
    assert cli("eval", mode[0], trained, *mode[1:], *sets)["images"] == 37

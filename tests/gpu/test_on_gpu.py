import pytest
import torch
import torch.nn.functional as F

import mocofast
from mocofast.data.choice import why_unavailable
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampler import Sampler
from mocofast.engine.batch import BatchMaker
from mocofast.engine.ranks import Ranks
from mocofast.engine.runtime import Runtime
from mocofast.engine.step import TrainStep
from mocofast.kernels import queue_info_nce
from mocofast.kernels.batch_norm import Branch, batch_norm_relu
from mocofast.kernels.dispatch import triton_for
from tests.support import cli, losses, mean_error, tiny

GPU = torch.device("cuda", 0)


def three_losses(images, out, changes):
    fixed = {"train.stop_at_step": 3, "data.image_size": 64, "data.backend": "cpu"}
    mocofast.pretrain(tiny(images, out, fixed | changes))
    return losses(out)


@pytest.mark.parametrize("mechanism", ["moco", "end_to_end", "memory_bank"])
def test_the_graph_gives_the_eager_steps_numbers(images, tmp_path, mechanism):
    chosen = {"moco.mechanism": mechanism, "train.kernels": "triton"}
    eager, graph = (
        three_losses(images, tmp_path / str(flag), chosen | {"train.cuda_graph": flag})
        for flag in (False, True)
    )
    assert graph == pytest.approx(eager, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_step_follows_the_definitions_and_never_waits(dtype):
    config, ranks = tiny(changes={"data.image_size": 64}), Ranks(GPU)
    make_batch = BatchMaker(config, ranks, 100)
    batch = make_batch(make_batch.noise(), 0)
    plain = TrainStep(config, Runtime(ranks, dtype), 100)
    fused = TrainStep(config, Runtime(ranks, dtype, optimizer="fused"), 100)
    for step in (plain, fused):
        step.tensors()["loss_scale"].fill_(16)
    with triton_for([]):
        plain(batch), plain(batch)
    fused(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fused(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    assert fused.meters[0].item() == pytest.approx(plain.meters[0].item(), abs=tolerance)
    assert fused.meters[3] == 2


@pytest.mark.parametrize("backend", ["dali", "nvjpeg", "cpu", "memory"])
def test_streamed_views_match_the_hosts(images, backend):
    if reason := why_unavailable(backend, GPU):
        pytest.skip(reason)
    index, sampler = open_index(images), Sampler(count=100, batch_size=16, augment=AugmentConfig())
    plans = [sampler.plan(step) for step in range(8)]
    host = Loader(index, DataConfig(image_size=64), torch.device("cpu"))
    loader = Loader(index, DataConfig(image_size=64, backend=backend, workers=2), GPU)
    streamed = [views.pixels.cpu() for views in loader.stream(plans)]
    with triton_for([]):
        assert (
            max(mean_error(a, host.load(p).pixels) for a, p in zip(streamed, plans, strict=True))
            < 2
        )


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
    y = batch_norm_relu(Branch(x, scale, shift), 32)[0].main
    wanted = F.batch_norm(x[-32:].float(), None, None, training=True).relu()
    torch.testing.assert_close(y[-32:].float(), wanted, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "mode", [["knn"], ["linear", "--epochs=1"], ["finetune", "--epochs=1"]], ids=str
)
def test_evaluation_counts_every_image(trained, images, val_images, mode):
    sets = "--train", images, "--val", val_images, "--workers=1"
    assert cli("eval", mode[0], trained, *mode[1:], *sets)["images"] == 37

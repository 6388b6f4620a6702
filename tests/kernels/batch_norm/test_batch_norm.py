import pytest
import torch
import torch.nn.functional as F

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.batch_norm.tiles import TILE_SHAPES
from mocofast.kernels.launch import observe_launches

FORMS = ["plain", "identity", "projection", "pool"]


def branch(shape, device, dtype=torch.float32, mean=0.5, spread=2.0):
    x = (mean + spread * torch.randn(shape)).to(device, dtype, memory_format=torch.channels_last)
    weight, bias = torch.randn(2, shape[1], device=device)
    return Branch(*(tensor.requires_grad_() for tensor in (x, weight, bias)))


def by_hand(branch, group_size):
    x, weight, bias = (tensor.double() for tensor in branch)
    groups = x.unflatten(0, (-1, group_size))
    variance, mean = torch.var_mean(groups, (1, 3, 4), correction=0, keepdim=True)
    y = ((groups - mean) / (variance + 1e-5).sqrt()).flatten(0, 1)
    moments = torch.stack([groups.mean((1, 3, 4)), groups.var((1, 3, 4))], dim=1)
    return y * weight[:, None, None] + bias[:, None, None], moments


def check(form, main, other, group_size, tolerance, in_triton=True, **options):
    shortcut = {"identity": other.x, "projection": other}.get(form)
    leaves = [*main, *{"identity": other[:1], "projection": other}.get(form, ())]
    y, moments = batch_norm_relu(
        main, group_size, shortcut, pool=form == "pool", in_triton=in_triton, **options
    )

    wanted, *wanted_moments = by_hand(main, group_size)
    if form == "projection":
        projected, other_moments = by_hand(other, group_size)
        wanted, wanted_moments = wanted + projected, [*wanted_moments, other_moments]
    wanted = (wanted + other.x if form == "identity" else wanted).relu()
    wanted = F.max_pool2d(wanted, 3, 2, 1) if form == "pool" else wanted

    grads_out = [torch.randn_like(y.main) for _ in range(1 if form == "plain" else 2)]
    grads = torch.autograd.grad(y[: len(grads_out)], leaves, grads_out)
    wanted_grads = torch.autograd.grad(
        wanted, leaves, sum(grad_out.double() for grad_out in grads_out)
    )
    pairs = zip([y.main, *moments, *grads], [wanted, *wanted_moments, *wanted_grads], strict=True)
    for ours, theirs in pairs:
        assert (ours.double() - theirs).norm() <= tolerance * theirs.norm()
    assert y.main.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "group_size"), [((6, 72, 7, 5), 3), ((2, 8, 12, 9), 2), ((8, 64, 1, 1), 4)]
)
def test_matches_float64(in_triton, device, form, shape, group_size):
    check(form, branch(shape, device), branch(shape, device), group_size, 1e-5, in_triton)


@pytest.mark.parametrize("form", FORMS)
def test_many_row_blocks_for_each_program(device, form):
    shape = (8, 16, 41, 37)
    check(form, branch(shape, device), branch(shape, device), 4, 1e-5)


@pytest.mark.parametrize("tiles", TILE_SHAPES)
def test_each_tile_shape_with_a_loop_in_each_program(device, monkeypatch, tiles):
    monkeypatch.setattr("mocofast.kernels.launch._wide_tiles", False)
    monkeypatch.setattr("mocofast.kernels.batch_norm.tiles._PROGRAMS_WANTED", 8)
    shape = (4, 136, 13, 11)
    check("projection", branch(shape, device), branch(shape, device), 2, 1e-5, tiles=tiles)


def test_the_pool_with_a_scale_of_zero(device):
    """All nine inputs then tie, and the scale's gradient depends on which is taken."""
    main = branch((4, 8, 7, 6), device)
    main.weight.data[:4], main.bias.data[:4] = 0, 1
    check("pool", main, main, 2, 1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1.5e-2), (torch.float16, 2e-3)])
def test_half_precision(device, form, dtype, tolerance):
    shape = (8, 64, 6, 6)
    check(form, branch(shape, device, dtype), branch(shape, device, dtype), 4, tolerance)


def test_large_mean_with_small_variance(device):
    """Unshifted fp32 sums of squares would be wrong here by far more than the variance."""
    main = branch((8, 16, 9, 9), device, mean=1000, spread=0.05)
    y, (moments,) = batch_norm_relu(main, 4, in_triton=True)
    wanted, wanted_moments = by_hand(main, 4)
    torch.testing.assert_close(moments.double(), wanted_moments, rtol=1e-5, atol=0)
    # The mean itself is an fp32 number, good to 3e-5, which is 6e-4 of the spread.
    torch.testing.assert_close(y.main.double(), wanted.relu(), rtol=0, atol=3e-3)


@pytest.mark.parametrize("pool", [False, True])
def test_a_nan_shows_in_the_moments(in_triton, device, pool):
    main = branch((4, 8, 5, 5), device)
    main.x.data[3, 2, 1, 1] = torch.nan
    assert batch_norm_relu(main, 2, pool=pool, in_triton=in_triton)[1][0][1, :, 2].isnan().all()


def launches_for(shape, group_size):
    launches = []
    x = torch.empty(shape, device="meta", memory_format=torch.channels_last)
    scale = torch.empty(shape[1], device="meta", requires_grad=True)
    with observe_launches(launches.append):
        batch_norm_relu(Branch(x, scale, scale), group_size, in_triton=True)
    return launches


def test_the_key_encoders_form_writes_no_gate():
    def gate():
        launch = launches_for((4, 8, 5, 5), 2)[-1]
        return launch.args[launch.kernel.arg_names.index("gate_ptr")]

    assert gate() is not None
    with torch.no_grad():
        assert gate() is None


@pytest.mark.parametrize(("channels", "side"), [(64, 56), (256, 14), (512, 7), (2048, 7)])
def test_32_images_give_every_multiprocessor_work(monkeypatch, channels, side):
    monkeypatch.setattr("mocofast.kernels.launch._wide_tiles", False)
    moments, _, normalize = launches_for((32, channels, side, side), 32)
    assert min(moments.grid[0], normalize.grid[0]) >= 132

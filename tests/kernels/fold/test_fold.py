import pytest
import torch

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.fold.layer import folded_block_end
from mocofast.kernels.fold.tiles import TILE_SHAPES
from mocofast.kernels.launch import observe_launches
from tests.kernels.fold.block_end import errors, folded, random_block

FORMS = {
    "identity": {"following": 24},
    "last": {},
    "projection": {"projected": 40, "following": 72},
    "strided": {"projected": 70, "stride": 2, "following": 8},
}
each_form = pytest.mark.parametrize("form", FORMS)


def worst(block, in_triton, **options):
    return max((e, name) for name, e in errors(folded(block, in_triton, **options), block).items())


@each_form
def test_the_algebra_is_exact(form):
    block = random_block((6, 10, 7, 5), 32, 3, **FORMS[form]).to(torch.float64)
    assert worst(block, in_triton=False)[0] < 1e-13


@each_form
@pytest.mark.parametrize(
    ("shape", "width", "group_size"), [((6, 67, 7, 5), 136, 3), ((8, 16, 1, 1), 64, 8)]
)
def test_ragged_sizes_match_float64(in_triton, device, form, shape, width, group_size):
    block = random_block(shape, width, group_size, **FORMS[form]).to(torch.float32, device)
    error, name = worst(block, in_triton)
    assert error < 1e-5, name


def test_many_row_blocks_in_each_sum(device):
    block = random_block((4, 16, 61, 59), 32, 2, **FORMS["strided"]).to(torch.float32, device)
    error, name = worst(block, in_triton=True)
    assert error < 1e-5, name


@pytest.mark.parametrize("tiles", TILE_SHAPES)
def test_each_tile_shape_in_fp16(device, monkeypatch, tiles):
    monkeypatch.setattr("mocofast.kernels.launch._wide_tiles", False)
    block = random_block((4, 72, 9, 8), 136, 2, **FORMS["projection"]).to(torch.float16, device)
    error, name = worst(block, in_triton=True, tiles=tiles)
    assert error < 1e-3, name


def test_the_next_batch_norm_needs_no_pass_for_its_moments(device):
    block = random_block((4, 16, 9, 8), 64, 2, **FORMS["identity"]).to(torch.float32, device)
    main, shortcut = block.branches()
    found = folded_block_end(main, 2, shortcut, block.leaves["next_w"], in_triton=True)
    branch, launches = Branch(found.following, *torch.randn(2, 24, device=device)), []
    with observe_launches(launches.append):
        y, moments = batch_norm_relu(branch, 2, in_triton=True, known_sums=found.following_sums)
    wanted, wanted_moments = batch_norm_relu(branch, 2, in_triton=False)
    torch.testing.assert_close((y, moments), (wanted, wanted_moments))
    assert [each.kernel.fn.__name__ for each in launches] == [
        "merge_moments_kernel",
        "normalize_kernel",
    ]


def test_a_nan_shows_in_the_moments_of_its_group(in_triton, device):
    block = random_block((4, 16, 3, 3), 32, 2).to(torch.float32, device)
    block.leaves["a"].data[3, 2, 1, 1] = torch.nan
    variance = folded(block, in_triton)["variance"]
    assert variance[0].isfinite().all() and variance[1].isnan().all()


def test_autocast_leaves_the_small_matrices_in_fp32():
    block = random_block((4, 16, 5, 5), 32, 2).to(torch.bfloat16)
    main, shortcut = block.branches()
    with torch.autocast("cpu", torch.bfloat16):
        (moments,) = folded_block_end(main, 2, shortcut, None, in_triton=False).moments
    assert torch.equal(moments[:, 1].double(), folded(block, in_triton=False)["variance"])

import pytest
import torch

from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.fold.layer import folded_block_end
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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("form", "narrow", "kernel"),
    [
        ("identity", 40, "multiply_twice_kernel"),
        ("projection", 72, "multiply_twice_kernel"),
        ("identity", 136, "multiply_kernel"),
        ("projection", 136, "multiply_kernel"),
    ],
)
def test_a_gpus_tiles_in_fp16(device, monkeypatch, form, narrow, kernel):
    monkeypatch.setattr("mocofast.kernels.launch._wide_tiles", False)
    monkeypatch.setattr("mocofast.kernels.fold.multiply._PROGRAMS_WANTED", 1)
    block = random_block((4, narrow, 9, 9), 72, 2, **FORMS[form]).to(torch.float16, device)
    with observe_launches((launches := []).append):
        error, name = worst(block, in_triton=True)
    assert error < 1e-3, name
    relu = next(each for each in launches if each.kernel.fn.__name__.startswith("multiply"))
    assert relu.kernel.fn.__name__ == kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["two kernels", "one"])
@pytest.mark.parametrize("size", [(7, 6), (1, 1)])
def test_a_halved_output_is_every_second_pixel_of_the_whole(device, dtype, size):
    block = random_block((16, 16, *size), 72, 8, **FORMS["identity"])
    reached = block.grads[0][:, :, ::2, ::2].clone()
    block.grads[0].zero_()[:, :, ::2, ::2] = reached
    whole, halved = block.to(dtype, device), block._replace(grads=[reached, block.grads[1]])
    for in_triton in (True, False):
        wanted = folded(whole, in_triton)
        wanted["y"] = wanted["y"][:, :, ::2, ::2]
        torch.testing.assert_close(folded(halved.to(dtype, device), in_triton, halve=True), wanted)
        with torch.no_grad():  # The key encoder need never write the other pixels.
            main, shortcut = whole.branches()
            found = folded_block_end(
                main, 8, shortcut, whole.leaves["next_w"], in_triton=in_triton, halve=True
            )
        assert torch.equal(found.y.cpu().double(), wanted["y"])
        assert torch.equal(found.following.cpu().double(), wanted["following"])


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

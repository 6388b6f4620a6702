import pytest
import torch

from mocofast.kernels.batch_norm.cpu.layer import cpp_batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from tests.kernels.batch_norm.test_batch_norm import FORMS, branch, by_hand, check

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [((6, 77, 7, 5), 3), ((2, 13, 12, 9), 2), ((12, 64, 1, 1), 4), ((4, 5, 181, 183), 2)],
    ids=["ragged", "one narrow group", "one pixel", "many parts"],
)
def test_matches_float64(threads, form, dtype, tolerance, shape, group_size):
    main, other = branch(shape, "cpu", dtype), branch(shape, "cpu", dtype, mean=-1, spread=0.5)
    if form == "pool" and dtype == torch.bfloat16:
        # Inputs that are far apart, or rounding would tie them and the pool might take another.
        main.x.data.round_()
        main.weight.data.copy_(main.weight.sign() + main.weight / 4)
    check(form, main, other, group_size, tolerance, in_triton=False, in_cpp=True)


def test_each_bf16_output_is_the_nearest_one():
    main = branch((8, 45, 9, 9), "cpu", torch.bfloat16)
    y, _ = cpp_batch_norm_relu(main, 4)
    torch.testing.assert_close(y.main.double(), by_hand(main, 4)[0].relu(), rtol=2**-8, atol=1e-5)


def test_large_mean_with_small_variance():
    main = branch((8, 16, 9, 9), "cpu", mean=1000, spread=0.05)
    _, (moments,) = cpp_batch_norm_relu(main, 4)
    torch.testing.assert_close(moments.double(), by_hand(main, 4)[1], rtol=1e-5, atol=0)


def results(main, other, grad, consumer="main"):
    y, moments = cpp_batch_norm_relu(main, 2, other)
    return y.main, *moments, *torch.autograd.grad(getattr(y, consumer), (*main, *other), grad)


@DTYPES
def test_the_bits_depend_on_neither_the_threads_nor_the_layout_nor_the_consumer(threads, dtype):
    main, other, (grad, _, _) = (branch((4, 40, 23, 19), "cpu", dtype) for _ in range(3))
    found = results(main, other, grad)
    torch.set_num_threads(3)
    main, other = (each._replace(x=each.x.contiguous()) for each in (main, other))
    assert all(map(torch.equal, found, results(main, other, grad.contiguous(), "skip")))


@DTYPES
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_channel_of_its_group(dtype, value):
    main, other, (grad, _, _) = (branch((4, 40, 5, 5), "cpu", dtype) for _ in range(3))
    main.x.data[3, 2, 1, 1] = value
    y, moments, _, x_grad, weight_grad, *_ = results(main, other, grad)
    spoilt = torch.zeros(y.shape, dtype=torch.bool)
    spoilt[2:, 2] = True
    assert torch.equal(y.isnan(), spoilt) and torch.equal(x_grad.isnan(), spoilt)
    assert not moments[1, :, 2].isfinite().any() and weight_grad[2].isnan()


def test_rounding_keeps_a_nan_whose_bits_would_carry():
    main = branch((2, 40, 3, 3), "cpu", torch.bfloat16)
    main.bias.data[:2] = torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32)
    assert cpp_batch_norm_relu(main, 2)[0].main[:, :2].isnan().all()


def test_tensors_that_do_not_match_never_reach_the_cpp():
    x, weight, bias = main = branch((4, 8, 3, 3), "cpu")
    for arguments in [
        (main, 3),
        (main, 2, x[:2]),
        (main, 2, x.bfloat16()),
        (main, 2, x.to("meta")),
        (Branch(x, weight[:4], bias), 2),
        (Branch(x, weight, bias.bfloat16()), 2),
    ]:
        with pytest.raises(ValueError, match="not one CPU layer"):
            cpp_batch_norm_relu(*arguments)

import pytest
import torch

from mocofast.kernels import ema_update_
from mocofast.kernels.launch import observe_launches


def check(keys, queries, momentum=0.9):
    expected = [
        momentum * k.double() + (1 - momentum) * q.double()
        for k, q in zip(keys, queries, strict=True)
    ]
    ema_update_(keys, queries, momentum)
    for key, wanted in zip(keys, expected, strict=True):
        torch.testing.assert_close(key.double(), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("momentum", [0, 0.5, 0.999, 1])
def test_matches_float64_on_ragged_shapes(in_triton, device, momentum):
    shapes = [(), (0,), (4096,), (8193,), *torch.randint(1, 30, (5, 3)).tolist()]
    check(*([torch.randn(s, device=device) for s in shapes] for _ in range(2)), momentum)


def test_strides_alignment_and_dtype_may_differ(in_triton, device):
    def randn(*shape):
        return torch.randn(shape, device=device)

    def last(x):
        return x.contiguous(memory_format=torch.channels_last)

    keys = [
        last(randn(8, 4, 3, 3)),
        randn(8, 4, 3, 3),
        randn(9001)[1:],
        randn(6, 8)[:, ::2],
        randn(5),
    ]
    queries = [
        randn(8, 4, 3, 3),
        last(randn(8, 4, 3, 3)),
        randn(9000),
        randn(4, 6).T,
        randn(5).half(),
    ]
    check(keys, queries)


def test_all_parameters_take_one_launch(device):
    key, query = (torch.nn.GRU(9, 7, 3).to(device) for _ in range(2))
    expected = (key.bias_hh_l2 + query.bias_hh_l2) / 2
    launches = []
    with observe_launches(launches.append):
        ema_update_(key.parameters(), query.parameters(), 0.5)
    assert len(launches) == 1
    torch.testing.assert_close(key.bias_hh_l2, expected)


@pytest.mark.parametrize(
    ("keys", "queries", "momentum", "cause"),
    [
        ([torch.ones(2)], [], 0.9, "1 key tensors but 0"),
        ([torch.ones(2)], [torch.ones(3)], 0.9, "shapes"),
        ([torch.ones(2).bfloat16()], [torch.ones(2)], 0.9, "use float32"),
        ([torch.ones(2)], [torch.ones(2)], 1.5, "between 0 and 1"),
    ],
)
def test_bad_input_is_named(keys, queries, momentum, cause):
    with pytest.raises(ValueError, match=cause):
        ema_update_(keys, queries, momentum)


def test_a_state_dicts_integers_are_copied(in_triton, device):
    key, query = (torch.nn.BatchNorm1d(3).to(device) for _ in range(2))
    for _ in range(7):
        query(torch.randn(4, 3, device=device))
    ema_update_(key.state_dict().values(), query.state_dict().values(), 0.75)
    assert key.num_batches_tracked == 7
    torch.testing.assert_close(key.running_mean, query.running_mean / 4)

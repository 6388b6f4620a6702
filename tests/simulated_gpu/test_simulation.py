"""The simulation itself: it reports what a GPU would get wrong, and nothing else."""

import pytest
import torch

from tests.simulated_gpu.device import simulated_gpu


def hand_over(wait, record):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    made_on_main = torch.ones(4, device="cuda")
    if wait:
        side.wait_stream(main)
    if record:
        made_on_main.record_stream(side)
    with torch.cuda.stream(side):
        made_on_main.sum()


@pytest.mark.parametrize(
    ("wait", "record", "race"), [(False, True, "not ordered"), (True, False, "was freed")]
)
def test_a_missing_wait_or_record_is_a_race(wait, record, race):
    with simulated_gpu():
        hand_over(wait=True, record=True)
    with pytest.raises(AssertionError, match=race), simulated_gpu():
        hand_over(wait, record)


def test_the_two_devices_are_kept_apart():
    with simulated_gpu():
        on_device, on_host = torch.ones(4).to("cuda"), torch.ones(4)
        assert (on_device * 2).is_cuda and on_device.cpu().is_cpu and on_host.device.type == "cpu"
        with pytest.raises(RuntimeError, match="same device"):
            on_device + on_host
        with pytest.raises(TypeError, match="numpy"):
            on_device.numpy()


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        work()
    return graph


def test_a_replay_reads_tensors_anew_but_not_pythons_values():
    with simulated_gpu():
        total, step, factor = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda"), [2]
        graph = capture(lambda: total.add_(step * factor[0]))
        total.zero_(), step.fill_(10)
        factor[0] = 3
        graph.replay(), graph.replay()
        assert total.item() == 40
        step = None
        with pytest.raises(RuntimeError, match="memory that was freed"):
            graph.replay()


@pytest.mark.parametrize(
    "wait",
    [torch.Tensor.tolist, bool, torch.nonzero, lambda x: x.new_tensor([1]), lambda x: x[x > 0]],
)
def test_the_host_cannot_wait_in_a_capture(wait):
    with simulated_gpu(), pytest.raises(RuntimeError, match="when stream is capturing"):
        values = torch.ones(1, device="cuda")
        capture(lambda: wait(values))

"""`mocofast.profile_loader`, which finds the bottleneck of any `DataLoader` and training step."""

import time
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from mocofast.base.errors import UsageError
from mocofast.bench.profile.transform_timer import TransformTimer
from mocofast.bench.profile.trials import LEAST_GAIN, Remedy, best_first, measured_gain
from mocofast.bench.timing import seconds_per_call
from mocofast.data.parallel.workers import available_cores

Step = Callable[[Any], object]

_SAMPLES, _MOST_READERS = 32, 32


def profile_loader(
    loader: Iterable[Any], step: Step | None = None, *, step_ms: float = 0, batches: int = 10
) -> dict[str, Any]:
    """Find out whether a data loader keeps up with a training step, and if it does not, why.

    The loader and the step are timed alone and together, and more workers are tried. `step` takes a
    batch, and is really called many times. Give `step_ms` instead to simulate a step by sleeping.

    The result's `bottleneck` is "step" if the loader keeps up. Otherwise it is "reading",
    "decoding", "augmentation" or "collation", or "loader" if the dataset cannot be indexed.
    """
    if (step and step_ms) or not 0 <= step_ms < float("inf") or batches < 1:
        raise UsageError("Give a step, or a step_ms above 0, or neither; and at least one batch.")
    run: Step = step or (lambda _: time.sleep(step_ms / 1000))
    batch = next(_endless(loader))
    seconds = {"step": seconds_per_call(lambda: run(batch), batches)}
    timer = TransformTimer()
    parts = _parts_of_a_batch(loader, timer)
    # The loader is timed alone last, so that a cold page cache does not count against it.
    seconds["together"] = _seconds_a_batch(loader, run, batches)
    seconds["loader"] = _seconds_a_batch(loader, lambda _: None, batches)

    slowest_part = max(parts, key=parts.__getitem__, default="loader")
    is_starved, remedies = seconds["loader"] > seconds["step"], []
    if parts and (is_starved or seconds["together"] > LEAST_GAIN * seconds["step"]):
        assert isinstance(loader, DataLoader)
        remedies = list(_more_workers(loader, run, slowest_part, seconds["together"]))
    if is_starved and slowest_part == "reading":
        remedies.append(Remedy("reading", "The dataset mostly waits, so use faster storage"))
    verdict = "The step waits for the loader." if is_starved else "The loader keeps up."
    if is_starved and slowest_part == "decoding" and "augmentation" not in parts:
        verdict += (
            " The dataset has no attribute such as `transform`, so any augmentation in it could "
            "not be timed apart from the decoding."
        )
    if is_starved and slowest_part == "augmentation" and (of_part := timer.seconds_of_part):
        name = max(of_part, key=of_part.__getitem__)
        verdict += f" {name} takes {of_part[name] / timer.wall_seconds:.0%} of the augmentation."
    if is_starved and parts and not remedies:
        verdict += (
            f" The cores that this process may use ({available_cores()}) leave no gain from more "
            f"workers. Give it more cores, or make the {slowest_part} cheaper."
        )
    return {
        "bottleneck": slowest_part if is_starved else "step",
        "advice": " ".join([verdict, *(each.describe() for each in best_first(remedies))]),
        "remedies": [each._asdict() for each in best_first(remedies)],
        "stages": [{"stage": name, "ms": 1000 * s} for name, s in (parts | seconds).items()],
    }


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            raise UsageError("The loader gives no batch, or cannot be iterated a second time.")


def _seconds_a_batch(loader: Iterable[Any], step: Step, least: int) -> float:
    """Return the mean seconds to fetch a batch from `loader` and run `step` on it.

    About `least` batches are timed, and at least two for each worker. A warm-up first uses up the
    batches that the workers can have prefetched.
    """
    workers, stream = max(1, getattr(loader, "num_workers", 0)), _endless(loader)
    ahead = workers * (getattr(loader, "prefetch_factor", None) or 1)
    calls = workers * max(2, least // workers)
    return seconds_per_call(lambda: step(next(stream)), calls, warm_up=ahead)


def _parts_of_a_batch(loader: Iterable[Any], timer: TransformTimer) -> dict[str, float]:
    """Return one worker's seconds per batch in reading, decoding, augmentation and collation.

    Reading is the wall time of fetching samples beyond their CPU time, which is taken to be a wait
    for storage. The result is empty unless `loader` is a batching `DataLoader` on an indexable
    dataset.
    """
    if not (isinstance(loader, DataLoader) and loader.batch_size):
        return {}
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return {}
    numbers = np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int).tolist()
    dataset = timer.watched(dataset)
    start, cpu_start = time.perf_counter(), time.process_time()
    samples = [dataset[number] for number in numbers]
    wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    collation = seconds_per_call(lambda: loader.collate_fn(samples), calls=1)
    wall, cpu = wall - timer.wall_seconds, cpu - timer.cpu_seconds
    parts = {"reading": max(0, wall - cpu), "decoding": min(wall, cpu)}
    if timer.calls:
        parts["augmentation"] = timer.wall_seconds
    parts["collation"] = collation
    return {name: seconds * loader.batch_size / _SAMPLES for name, seconds in parts.items()}


def _more_workers(
    loader: DataLoader[Any], step: Step, part: str, seconds: float
) -> Iterator[Remedy]:
    """Try a copy of the loader with more workers, and yield that remedy if it is faster.

    `part` is the slowest part of loading, and `seconds` is the present time per batch.
    """
    readers = min(_MOST_READERS, 4 * max(1, loader.num_workers)) * (part == "reading")
    if (workers := max(available_cores(), readers)) <= loader.num_workers:
        return
    changed = copy(loader)
    changed.num_workers, changed.prefetch_factor = workers, loader.prefetch_factor or 2
    changed._iterator = None  # Otherwise the copy would reuse the original's persistent workers.
    present, trial = (partial(_seconds_a_batch, each, step) for each in (loader, changed))
    if gain := measured_gain(present, trial, seconds):
        yield Remedy("too few workers", "Use more workers", f"num_workers={workers}", gain)

"""Running the user's own augmentation, `augment.transform`, on views with seeded randomness."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.base.own_code import trusted
from mocofast.data.randomness import Ints, Purpose, hash64

_TRIAL_VIEWS = 16


def transform_seeds(seed: int, step: int, slots: Ints, views: int) -> Ints:
    """Return `[images, views, 3]` seeds of 32 bits, for torch's, Python's and NumPy's generators.

    `slots` are the images' positions in the global batch. Each generator has a seed of its own,
    because all three are Mersenne Twisters, and equal seeds would make their draws agree.
    """
    grid = np.ix_(slots, np.arange(views), np.arange(3))
    return (hash64(Purpose.TRANSFORM, seed, step, *grid) >> np.uint64(32)).astype(np.int64)


def apply_transform(name: str, views: Tensor, seeds: Ints) -> Tensor:
    """Return a copy of `views` with the user's transform `name` applied to each view.

    `views` is a uint8 CPU tensor `[images, views, size, size, channels]`. This function seeds the
    process's global random generators. So call it only in a worker process or in the training
    thread, and never in a loader's background thread, which would share them with other code.
    """
    function = trusted(name, "--augment.transform", "transform")
    results = views.clone(memory_format=torch.contiguous_format)
    with _as_in_a_worker():
        for view, own_seeds in zip(results.flatten(0, 1), seeds.reshape(-1, 3), strict=True):
            for_torch, for_python, for_numpy = own_seeds.tolist()
            torch.default_generator.manual_seed(for_torch)
            random.seed(for_python)
            np.random.seed(for_numpy)
            planes = view.permute(2, 0, 1)
            try:
                result = function(planes.clone(memory_format=torch.contiguous_format))
            except Exception as error:  # The user's code may raise anything.
                raise UsageError(
                    f"The transform {name} fails on {_describe(planes)}: "
                    f"{type(error).__name__}: {error}"
                ) from error
            if _describe(result) != _describe(planes):
                raise UsageError(
                    f"The transform {name} returns {_describe(result)}. It must return what it "
                    f"takes, {_describe(planes)}. The engine crops and normalises the views itself."
                )
            planes.copy_(result)
    return results


def try_transform(name: str, size: int, channels: int) -> None:
    """Try the user's transform on views of noise, and raise UsageError if it fails.

    It is also an error if the transform gives different results for the same seeds.
    """
    shape = _TRIAL_VIEWS, 1, size, size, channels
    views = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    seeds = transform_seeds(0, 0, np.arange(_TRIAL_VIEWS), 1)
    if not torch.equal(apply_transform(name, views, seeds), apply_transform(name, views, seeds)):
        raise UsageError(
            f"The transform {name} gives other views for the same seeds, so a run could not be "
            "repeated or resumed exactly. Let it keep no state, and draw only from the global "
            "generators of torch, random and numpy.random, or seed its own from them in each call."
        )


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"an object of type {type(value).__name__}"
    dtype = str(value.dtype).removeprefix("torch.")
    return f"a {dtype} tensor {list(value.shape)} on the {value.device.type}"


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """Run the block with one torch thread, then restore the thread count and the global RNG states.

    The number of threads changes the rounding of sums, and views must not depend on it.
    """
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(of_python)
        np.random.set_state(of_numpy)

"""The data loader, which turns each batch's `Plan` into augmented uint8 views on the device.

A plan names the batch's images and their random parameters, so the loader keeps no position in the
dataset.
"""

import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mocofast.base.signals import ShouldStop
from mocofast.data.backends.backend import Backend, Prepared
from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.backends.cpu import CpuBackend
from mocofast.data.backends.encoded import EncodedBackend, EncodedBatch
from mocofast.data.backends.memory import MemoryBackend
from mocofast.data.cache.shared import SharedImages
from mocofast.data.parallel.process_pool import ITEMS_PER_WORKER, map_in_processes
from mocofast.data.parallel.shared_ring import SharedRing
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.profiler_range import profiler_range
from mocofast.data.randomness import Ints
from mocofast.data.recovery import restarting
from mocofast.data.sampling.sampler import Plan
from mocofast.data.sampling.views import with_places
from mocofast.data.source import Source
from mocofast.data.transfer import upload
from mocofast.data.transform import apply_transform
from mocofast.data.turns import turn
from mocofast.data.unusable import Unusable
from mocofast.kernels.color import apply_color
from mocofast.kernels.host.views import color_in_cpp

log = logging.getLogger(__name__)
Step = TypeVar("Step")  # Identifies a batch: a step number, or a range of samples.
Item = TypeVar("Item")
PixelsByGroup = dict[str, Tensor]

_GPU_THREADS = 2  # With two threads, one's CPU work overlaps the other's decoding on the GPU.


class Views(NamedTuple):
    """One loaded batch: the augmented views of its images, and their sample numbers."""

    # Maps the name of each group of views to uint8 [images, views, size, size, channels].
    groups: PixelsByGroup
    ids: Ints  # The planned sample numbers, even where another image has replaced an unusable one.
    unusable: list[Unusable]
    # Each image's group of related images, if `data.group_column` is set.
    group_ids: Ints | None = None

    @property
    def pixels(self) -> Tensor:
        """The uint8 tensor of the first group of views, which is often the only group."""
        return next(iter(self.groups.values()))

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        for pixels in self.groups.values():
            pixels.record_stream(stream)


def _backend_class(name: str) -> type[Backend[Any]]:
    # These backends are imported lazily, because DALI is optional, and newer versions of
    # torchvision deprecate the decoder that `nvjpeg` uses.
    if name == "dali":
        from mocofast.data.backends.dali import DaliBackend

        return DaliBackend
    if name == "nvjpeg":
        from mocofast.data.backends.nvjpeg import NvjpegBackend

        return NvjpegBackend
    return MemoryBackend if name == "memory" else CpuBackend


class Loader:
    def __init__(
        self, source: Source, settings: LoaderSettings, cache: SharedImages | None = None
    ) -> None:
        """Create a loader for `source` with the backend that `settings` names.

        With a `cache`, the `cpu` and `memory` backends decode each image only once.
        """
        self.source, self.settings, self.cache = source, settings, cache
        self.backend = _backend_class(settings.backend)(source, settings, cache)
        self.cache_summary = ""  # Tells the user what is cached in memory, or why nothing is.
        self._has_reported_the_cache = False

    def load(self, plan: Plan) -> Views:
        """Load one batch in the calling thread, without workers or prefetching."""
        views = self.finish(self.backend.prepare(plan))
        return views._replace(groups=self._uploaded(views))

    def stream(
        self,
        plan_of: Callable[[Step], Plan],
        steps: Iterable[Step],
        should_stop: ShouldStop | None = None,
    ) -> Generator[Views, None, None]:
        """Yield the batch of each step, prefetched. Close the generator to stop the workers.

        Loading recovers from a killed worker and from a short storage outage. The wait for the
        storage ends early if `should_stop` returns true.
        """
        with closing(restarting(partial(self._stream, plan_of), steps, should_stop)) as batches:
            for views in batches:
                self._report_a_closed_cache()
                yield views

    def _report_a_closed_cache(self) -> None:
        if self.cache and self.cache.is_closed and not self._has_reported_the_cache:
            self._has_reported_the_cache = True
            log.info(
                f"There is no room for more than {self.cache.bytes_used / 1e9:.2f} GB of decoded "
                "images. The others are decoded again in each epoch, and give the same views."
            )

    def _stream(
        self, plan_of: Callable[[Step], Plan], steps: Iterable[Step]
    ) -> Generator[Views, None, None]:
        """Yield the batch of each step, prefetched, with no recovery from failures.

        The workers are sent only the step and call `plan_of` themselves, since planning a batch
        takes about as long as a training step on a GPU.
        """
        if self.settings.color != "workers":
            with closing(self._prepare_ahead(plan_of, steps)) as prepared:
                yield from self.finish_all(prepared)
            return

        def make_views(step: Step) -> Views:
            return self.finish(self.backend.prepare(plan_of(step)))

        with closing(map_in_processes(make_views, steps, self.settings.workers)) as on_host:
            for views, uploaded in self._run_ahead(self._uploaded, on_host):
                yield views._replace(groups=uploaded)

    def finish_all(self, prepared: Iterable[Prepared[Any]]) -> Generator[Views, None, None]:
        """Yield the finished views of each batch that the backend has prepared on the CPU.

        On a GPU, background threads finish the batches before they are needed.
        """
        for batch, groups in self._run_ahead(self._crop_and_augment, prepared):
            yield self._as_views(batch, groups)

    def finish(self, prepared: Prepared[Any]) -> Views:
        return self._as_views(prepared, self._crop_and_augment(prepared))

    def _crop_and_augment(self, prepared: Prepared[Any]) -> PixelsByGroup:
        with profiler_range("decode"):
            cropped = self.backend.finish(prepared)
        with profiler_range("augment"):
            return self.augment(cropped, prepared.plan)

    def _as_views(self, prepared: Prepared[Any], groups: PixelsByGroup) -> Views:
        """Apply the user's transform to the augmented pixels, and package them as `Views`.

        This last stage never runs in the loader's background threads, because the user's transform
        seeds the process's global random generators.
        """
        plan = prepared.plan
        groups = self.transform(groups, plan)
        if plan.group_ids is None:
            return Views(groups, plan.ids, prepared.unusable)
        pairs = {name: views.view(-1, 2, *views.shape[2:]) for name, views in groups.items()}
        return Views(pairs, plan.ids[::2], prepared.unusable, plan.group_ids)

    def augment(self, cropped: Iterable[Tensor], plan: Plan) -> PixelsByGroup:
        """Apply the plan's colour changes, vertical flips and rotations to the cropped views.

        `cropped` has one tensor for each group of views. The result is keyed by the group's name.
        """
        device, groups = self.settings.views_device, {}
        for pixels, (group, place) in zip(cropped, with_places(plan.groups), strict=True):
            if plan.changes_color(place):
                programs = upload(plan.programs[:, place], device).flatten(0, 1)
                pixels = self._recolor(pixels.flatten(0, 1), programs).view(pixels.shape)
            if plan.turns is not None:
                pixels = turn(pixels, upload(plan.turns[:, place], device))
            groups[group.name] = pixels
        return groups

    def transform(self, groups: PixelsByGroup, plan: Plan) -> PixelsByGroup:
        """Apply `augment.transform`, on the host, to each group of views whose recipe has one."""
        groups = dict(groups)
        for group, place in with_places(plan.groups):
            if plan.seeds is not None and (name := group.recipe.transform):
                with profiler_range("transform"):
                    pixels = apply_transform(name, groups[group.name].cpu(), plan.seeds[:, place])
                # This copy blocks, so that any stream may use the views.
                groups[group.name] = pixels.to(self.settings.views_device)
        return groups

    def _uploaded(self, views: Views) -> PixelsByGroup:
        return {name: upload(each, self.settings.device) for name, each in views.groups.items()}

    def _recolor(self, views: Tensor, programs: Tensor) -> Tensor:
        in_triton = self.settings.runs_in_triton("color")
        if self.settings.in_cpp and views.is_cpu and not in_triton:
            return color_in_cpp(views, programs)
        return apply_color(views, programs, in_triton)

    def _prepare_ahead(
        self, plan_of: Callable[[Step], Plan], steps: Iterable[Step]
    ) -> Generator[Prepared[Any], None, None]:
        backend, workers = self.backend, self.settings.workers
        if not (workers and isinstance(backend, EncodedBackend)):
            yield from map_in_processes(lambda step: backend.prepare(plan_of(step)), steps, workers)
            return

        def prepare_into_ring(numbered_step: tuple[int, Step]) -> Prepared[EncodedBatch]:
            number, step = numbered_step
            prepared = backend.prepare(plan_of(step))
            ring.write(number, prepared.payload.data)
            prepared.payload = replace(prepared.payload, data=prepared.payload.data[:0])
            return prepared

        # The ring needs a slot for each batch that a worker may be writing, or that a thread has
        # yet to decode.
        ring = SharedRing(slots=ITEMS_PER_WORKER * workers + _GPU_THREADS + 1)
        results = map_in_processes(prepare_into_ring, enumerate(steps), workers)
        with closing(ring), closing(results):
            for number, prepared in enumerate(results):
                data = ring.read(number, length=prepared.payload.offsets[-1])
                prepared.payload = replace(prepared.payload, data=data)
                yield prepared

    def _run_ahead(
        self, stage: Callable[[Item], PixelsByGroup], items: Iterable[Item]
    ) -> Generator[tuple[Item, PixelsByGroup], None, None]:
        """Yield `(item, stage(item))` for each item, in order.

        On a GPU, background threads run `stage` ahead of the consumer, each on its own CUDA stream.
        """
        if self.settings.device.type != "cuda":
            # Threads are not used here: torch already occupies the cores, and Triton's interpreter
            # is not thread-safe.
            yield from ((item, stage(item)) for item in items)
            return

        def on_own_stream(item: Item) -> tuple[Item, PixelsByGroup]:
            if not hasattr(thread, "stream"):
                torch.cuda.set_device(self.settings.device)
                thread.stream = torch.cuda.Stream()
            with torch.cuda.stream(thread.stream):
                groups = stage(item)
            thread.stream.synchronize()  # After this wait, any other stream may use the views.
            return item, groups

        thread = threading.local()
        for item, groups in map_in_threads(on_own_stream, items, _GPU_THREADS):
            for pixels in groups.values():
                pixels.record_stream(torch.cuda.current_stream())
            yield item, groups

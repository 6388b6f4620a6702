"""`Step` and `Update`: the objects that a method's `losses` and `update` receive in each step.

In the shapes, n counts the images on this rank, or in one of its micro-batches. N counts the images
on all ranks, and C is the length of a vector.
"""

import math
from functools import cached_property
from weakref import proxy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.distributed.shuffle import gather_in_order
from mocofast.engine.methods.method import Queue
from mocofast.engine.training.batch import Batch
from mocofast.engine.training.networks import Networks
from mocofast.kernels.info_nce import in_one_group


class Update:
    """The argument of `Method.update`: a step's outputs on all ranks, and writes to the state.

    It covers the whole global batch, so that the method's state stays the same on every rank. Its
    writes take effect together with the optimizer's update, and only if the step's values were
    finite.
    """

    def __init__(self, networks: Networks, batch: Batch) -> None:
        self._networks, self._batch, self._ranks = networks, batch, networks.runtime.ranks
        self._writes: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self.number = batch.step  # The step's number, counted from 0.
        # The parts refer back weakly, so that a step's images are freed as soon as it ends.
        self.parts = [
            Step(networks, batch, images, proxy(self)) for images in networks.micro_batches
        ]
        # The keys come first, so that their activations are freed before the queries' pile up.
        if encoder := networks.encoders.get("key"):
            with torch.no_grad(), networks.key_stream.fork(batch.keys, batch.dropout_seeds):
                inputs = batch.keys, batch.dropout_seeds[1]
                keys = [encoder(*map(part.rows_of, inputs)) for part in self.parts]
                self._shuffled_keys = _joined(
                    [part.by_view(k) for part, k in zip(self.parts, keys, strict=True)]
                )

    def all_keys(self) -> Tensor:
        """Return the keys `[views, N, C]` of the global batch, in the images' unshuffled order."""
        return self._all_keys

    def all_queries(self, views: str | None = None) -> Tensor:
        """Return all ranks' `Step.queries`, as `[views, N, C]`."""
        return self._gathered([part.queries(views) for part in self.parts])

    def all_projections(self, views: str | None = None) -> Tensor:
        """Return all ranks' `Step.projections`, as `[views, N, C]`."""
        return self._gathered([part.projections(views) for part in self.parts])

    def all_targets(self, views: str | None = None) -> Tensor:
        """Return all ranks' `Step.targets`, as `[views, N, C]`."""
        return self._gathered([part.targets(views) for part in self.parts])

    def all_mean_patch_targets(self, views: str | None = None) -> Tensor:
        """Return all ranks' `Step.patch_targets`, averaged over the patches: `[views, N, C]`."""
        return self._gathered([part.patch_targets(views).mean((2, 3)) for part in self.parts])

    def all_ids(self) -> Tensor:
        """Return the number in the dataset of each image of the global batch, as `[N]`."""
        return self._ranks.gather(self._batch.ids)

    def write(self, state: Tensor, values: Tensor, rows: Tensor | None = None) -> None:
        """Schedule `state[rows] = values`, or with no `rows` the replacement of all of `state`.

        `state` must be a tensor that the method made in `setup`. The write happens at the end of
        the step.
        """
        if not any(state is each for each in self._networks.state.values()):
            raise UsageError(
                "Only the state can be written: a whole tensor or Queue that `setup` has given an "
                "attribute of its own, outside any list or dict."
            )
        self._writes.append((state, values, rows))

    def enqueue(self, queue: Queue, keys: Tensor) -> None:
        """Replace the queue's oldest keys with `keys`, `[views, N, C]`, at the end of the step."""
        keys, size = keys.flatten(0, -2), len(queue.keys)
        if len(keys) > size:
            raise UsageError(f"A queue of {size} cannot take the {len(keys)} keys of one step.")
        rows = (queue.oldest + torch.arange(len(keys), device=keys.device)) % size
        self.write(queue.keys, keys, rows)
        if queue.groups is not None and (ids := self.all_group_ids) is not None:
            self.write(queue.groups, ids.repeat(len(keys) // len(ids)), rows)
        self.write(queue.oldest, (queue.oldest + len(keys)) % size)

    def commit(self, finite: Tensor) -> None:
        """Apply the scheduled writes if `finite` is true. Only the engine calls this.

        The choice is made on the device, so the host does not wait to read `finite`.
        """
        for state, values, rows in self._writes:
            if rows is None:
                state.copy_(torch.where(finite, values, state))
            else:
                state.index_copy_(0, rows, torch.where(finite, values.to(state.dtype), state[rows]))

    def _gathered(self, parts: list[Tensor]) -> Tensor:
        return gather_in_order(_joined(parts), slice(None), self._ranks)

    @cached_property
    def own_queries(self) -> Tensor:
        return _joined([part.queries() for part in self.parts])

    @cached_property
    def all_group_ids(self) -> Tensor | None:
        return self._ranks.gather(self._batch.group_ids) if len(self._batch.group_ids) else None

    @cached_property
    def _all_keys(self) -> Tensor:
        networks = self._networks
        if networks.method.keys_from is None:
            raise UsageError("There are no keys. Set the method's `keys_from`.")
        if encoder := networks.encoders.get("key"):
            shuffled = self._shuffled_keys
            networks.key_stream.join(shuffled, *encoder.statistics_of_passes)
        else:
            shuffled = self.parts[0].outputs(None)["keys"]
        return gather_in_order(shuffled, self._batch.unshuffle, self._ranks)


class Step:
    """The argument of `Method.losses`: the encoders' outputs for this rank's images in one step.

    With micro-batches, it covers one of them. The `views` argument of its methods names an entry of
    `Method.views`, by default the first. Each entry passes through the query encoder once, when it
    is first asked for.
    """

    def __init__(self, networks: Networks, batch: Batch, images: slice, whole: Update) -> None:
        self._networks, self._batch, self._images, self._whole = networks, batch, images, whole
        self._config, self._ranks = networks.config, networks.runtime.ranks
        self._outputs: dict[int, dict[str, Tensor]] = {}
        self._maps: dict[int, list[Tensor]] = {}
        self._teacher_outputs: dict[int, list[Tensor]] = {}
        self.number = batch.step  # The step's number, counted from 0.
        self.ids = batch.ids[images]  # Each image's number in the dataset.
        self.logged: dict[str, Tensor] = {}
        self.top1: Tensor | None = None  # The share of queries whose own key scored highest.

    def queries(self, views: str | None = None) -> Tensor:
        """Return the query encoder's output `[views, n, C]`, after any predictor."""
        return self.outputs(views)["queries"]

    def projections(self, views: str | None = None) -> Tensor:
        """Return the projection head's output `[views, n, C]`, before the predictor."""
        return self._networks.encoders["query"].finished(self.outputs(views)["projections"])

    def features(self, views: str | None = None) -> Tensor:
        """Return the backbone's pooled features `[views, n, width]`."""
        return self.outputs(views)["features"].to(self._networks.runtime.weights_dtype)

    def keys(self) -> Tensor:
        """Return the keys `[views, n, C]` of this step's images, aligned with `queries`.

        With two symmetric views, each view's key comes from the other view.
        """
        return self.own_rows(self.all_keys())

    def all_keys(self) -> Tensor:
        """Return the keys `[views, N, C]` of the global batch, with views ordered as in `keys`."""
        return self._whole.all_keys()

    def targets(self, views: str | None = None) -> Tensor:
        """Return the teacher's pooled features `[views, n, C]`.

        A cached teacher gives `[1, n, C]`: its features of the unaugmented images, with zeros for
        an unusable one.
        """
        if self._networks.method.teacher == "cached":
            return self._batch.targets[None, self._images].to(self._networks.runtime.weights_dtype)
        return self._of_live_teacher(views)[0]

    def patch_targets(self, views: str | None = None) -> Tensor:
        """Return the teacher's last feature map, as `[views, n, rows, columns, C]`."""
        if not self._networks.method.dense:
            raise UsageError("There are no patch features. Set the method's `dense = True`.")
        return self._of_live_teacher(views)[1]

    def patch_queries(self, views: str | None = None) -> Tensor:
        """Return a linear head's prediction of `patch_targets`, from the student's feature maps."""
        grid, encoder = self.patch_targets(views).shape[2:4], self._networks.encoders["query"]
        self.outputs(views)
        return self.by_view(encoder.project_patches(self._maps[self._place_of(views)], grid))

    def _of_live_teacher(self, views: str | None) -> list[Tensor]:
        if (teacher := self._networks.teacher) is None:
            raise UsageError("There are no targets. Set the method's `teacher`.")
        if (place := self._place_of(views)) not in self._teacher_outputs:
            pixels, _ = self._inputs(place)
            self._teacher_outputs[place] = list(map(self.by_view, teacher(pixels)))
        return self._teacher_outputs[place]

    def frozen(self, network: nn.Module, views: str | None = None) -> Tensor:
        """Return a frozen network's output `[views, n, ...]` for the query encoder's images."""
        pixels, _ = self._inputs(self._place_of(views))
        with torch.no_grad(), self._networks.runtime.autocast():
            output: Tensor = network(self._networks.normalize(pixels))
        return self.by_view(output.to(self._networks.runtime.weights_dtype))

    def gather(self, vectors: Tensor) -> Tensor:
        """Gather `[views, n, C]` from all ranks into `[views, N, C]`. Gradients flow back."""
        if not self._networks.method.needs_whole_batch:
            raise UsageError("`gather` rules out micro-batches. Set `needs_whole_batch = True`.")
        return gather_in_order(vectors, slice(None), self._ranks)

    def own_rows(self, vectors: Tensor) -> Tensor:
        """Select this step's images, `[views, n, ...]`, from a global `[views, N, ...]`."""
        return vectors[:, self._ranks.share(self._config.train.batch_size)][:, self._images]

    def parameter(self, name: str) -> Tensor:
        """Return a parameter of the heads by name, such as "head.prototypes". It gets gradients."""
        return self._networks.encoders["query"].parameter(name)

    def log(self, name: str, value: Tensor) -> None:
        """Add a scalar to the metrics, without making it a part of the loss."""
        self.logged[name] = value.detach().to(self._networks.runtime.weights_dtype)

    def info_nce(self, q: Tensor, k: Tensor, negatives: Queue | Tensor) -> Tensor:
        """Return the InfoNCE loss of the queries `q`, averaged over images and summed over views.

        `k` holds each query's positive key, and is broadcast to the shape of `q`. The temperature
        is `moco.temperature`. Only `q` gets a gradient.
        """
        runtime, views, groups = self._networks.runtime, len(q), None
        if isinstance(negatives, Queue):
            if negatives.groups is not None:  # Keys of related images are not used as negatives.
                groups = self._batch.group_ids[self._images].repeat(views), negatives.groups
            negatives = negatives.keys
        rows = q.flatten(0, 1), k.expand_as(q).flatten(0, 1), negatives.to(runtime.dtype)
        in_triton, temperature = "info_nce" in runtime.kernels, self._config.moco.temperature
        return self._scored(*self._networks.info_nce(*rows, temperature, in_triton, groups), views)

    def info_nce_in_batch(self, q: Tensor) -> Tensor:
        """Return the InfoNCE loss of the queries `q`, with the batch's other keys as negatives.

        A query's positive is its own image's key, and its negatives are the other images' keys of
        the same view, on all ranks. The loss is averaged over images and summed over views.
        """
        logits = (q @ self.all_keys().mT).flatten(0, 1) / self._config.moco.temperature
        positions = self._networks.positions[self._images, None]
        # With patches, an image has several queries in each view.
        own_keys = positions.expand(len(q), -1, q.shape[1] // len(positions)).flatten()
        # Keys of related images are not used as negatives.
        if (ids := self._whole.all_group_ids) is not None:
            same_group = in_one_group(ids[own_keys], ids)
            logits = logits.masked_fill(same_group.scatter(1, own_keys[:, None], False), -math.inf)
        top1 = (logits.argmax(1) == own_keys).to(q.dtype).mean()
        return self._scored(F.cross_entropy(logits, own_keys), top1, len(q))

    def _scored(self, mean_loss: Tensor, top1: Tensor, views: int) -> Tensor:
        self.top1 = top1 if self.top1 is None else self.top1
        return mean_loss if views == 1 else views * mean_loss

    def outputs(self, views: str | None) -> dict[str, Tensor]:
        if (place := self._place_of(views)) not in self._outputs:
            self._outputs[place] = self._encode(place)
        return self._outputs[place]

    def _encode(self, place: int) -> dict[str, Tensor]:
        method, encoder = self._networks.method, self._networks.encoders["query"]
        (pixels, seeds), cut = self._inputs(place), method.patches_a_side
        count = len(pixels) // len(self.ids)
        has_keys = method.keys_from == "query encoder" and place == 0
        if has_keys:  # Queries and keys can share one pass, since no BatchNorm group contains both.
            pixels, seeds = (
                torch.cat([pixels, self._batch.keys]),
                self._batch.dropout_seeds.flatten(),
            )
        if cut == 1:
            features, self._maps[place] = encoder.features(pixels, seeds)
        else:  # An image's patches stay together, and so in one BatchNorm group.
            seeds = seeds[:, None] ^ (torch.arange(cut**2, device=seeds.device) << 30)
            features, _ = encoder.features(_patches(pixels, cut), seeds.flatten())
            features = method.join_patches(features.unflatten(0, (-1, cut**2))).flatten(0, 1)
        projections, predictions = encoder.project(features)
        rows = {"features": features, "projections": projections}
        rows["queries"] = encoder.finished(predictions)
        if has_keys:
            queries, keys = rows["queries"].chunk(2)
            rows = {name: each.chunk(2)[0] for name, each in rows.items()}
            rows |= {"queries": queries, "keys": keys}
        return {name: each.unflatten(0, (count, -1)) for name, each in rows.items()}

    def _inputs(self, place: int) -> tuple[Tensor, Tensor]:
        """Return the uint8 pixels and the dropout seeds of entry number `place` of `Method.views`.

        The pixels are `[views * n, H, W, channels]`.
        """
        seeds = self.rows_of(self._batch.dropout_seeds[0])
        if place == 0:
            return self.rows_of(self._batch.queries), seeds
        pixels = self.rows_of(self._batch.other_views[place - 1])
        numbers = torch.arange(len(pixels) // len(self.ids), device=seeds.device)
        return pixels, (seeds[: len(self.ids)] ^ (place << 24 | numbers << 16)[:, None]).flatten()

    def _place_of(self, views: str | None) -> int:
        names = list(self._networks.method.views)
        if views is not None and views not in names:
            raise UsageError(f"The method has no views {views!r}. It has: {', '.join(names)}.")
        return names.index(views or names[0])

    def rows_of(self, rows: Tensor) -> Tensor:
        """Select this micro-batch's rows from a tensor `[views * n, ...]` of the whole rank."""
        return torch.unflatten(rows, 0, (-1, len(self._batch.ids)))[:, self._images].flatten(0, 1)

    def by_view(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, len(self.ids)))


def _joined(parts: list[Tensor]) -> Tensor:
    """Concatenate the micro-batches' tensors into the whole rank's `[views, n, C]`."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _patches(views: Tensor, cut: int) -> Tensor:
    """Cut each square view into a grid of `cut` x `cut` patches.

    `[n, H, W, channels]` becomes `[n * cut^2, H / cut, W / cut, channels]`.
    """
    count, size, _, channels = views.shape
    pieces = views.view(count, cut, size // cut, cut, size // cut, channels)
    return pieces.transpose(2, 3).flatten(0, 2)

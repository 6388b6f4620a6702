"""An encoder whose weights are views of flat buffers, so that one pass updates them all."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mocofast.engine.config import Config
from mocofast.engine.flat_layout import Slot, lay_out
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.feature_maps import features_and_maps, on_one_grid
from mocofast.engine.models.grouped_norm import GroupedNorm
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.models.pretraining_layers import PassContext, swap_layers
from mocofast.engine.models.resnet import ResNet
from mocofast.engine.runtime.passes import backbone_passes
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.side_stream import SideStream

_MOST_COMPILATIONS = 64


class FlatEncoder:
    """An encoder for pretraining, whose parameters are views of one flat buffer.

    `weights` holds all parameters in fp32, and the optimizer updates it. In mixed precision, `copy`
    holds them in 16 bits, and convolutions and linear layers compute with that. `trained` is False
    for the key encoder, which has no predictor.
    """

    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, trained: bool) -> None:
        # Copy the modules only, since their tensors are about to be replaced.
        shared_tensors = {id(t): t for t in (*encoder.parameters(), *encoder.buffers())}
        self._encoder = deepcopy(encoder, memo=shared_tensors).train()
        if not trained:
            self._encoder.predictor = nn.Sequential()
        self._runtime, self._is_fused = runtime, config.model.is_fused
        self._unit_length = config.moco.method.unit_length
        self._normalize = Normalize(
            config.augment.mean,
            config.augment.std,
            runtime.dtype,
            runtime.device,
            runtime.choices.stem,
        )
        ranks = runtime.ranks
        self._group_size = backbone_passes(config, ranks.size)[0 if trained else -1].group_size
        self._context = PassContext(peers=ranks if config.groups_span(ranks.size) else None)

        self.gradient_stream = SideStream(enabled=trained and runtime.choices.gradient_stream)

        self.slots = lay_out(self._encoder)
        self.trained_slots = [slot for slot in self.slots if slot.is_trained]
        self.weights = torch.zeros(
            self.slots[-1].end, dtype=runtime.weights_dtype, device=runtime.device
        )
        for slot in self.slots:
            slot.view(self.weights).copy_(encoder.get_parameter(slot.name).detach())
        self.copy = self.weights.to(runtime.dtype) if runtime.dtype != self.weights.dtype else None
        parameters = [self._replace_parameter(slot, trained) for slot in self.slots]
        self.parameters = parameters[: len(self.trained_slots)]

        self._take_over_buffers(config.model.freeze_bn)
        self._swapped_norms = swap_layers(self._encoder, self._context, config.model)
        self._is_dense = config.moco.method.dense
        backbone = self._encoder.backbone
        self._backbone: Any = partial(features_and_maps, backbone) if self._is_dense else backbone
        if runtime.choices.backbone == "compiled":
            # A run whose resolution grows compiles both encoders at each resolution, which can
            # exceed torch's default limit of 8 compilations.
            torch._dynamo.config.recompile_limit = _MOST_COMPILATIONS
            self._backbone = torch.compile(self._backbone, dynamic=False)
        self._fused_moments: list[Tensor] = []
        self.statistics_of_passes: list[Tensor] = []

    def _replace_parameter(self, slot: Slot, trained: bool) -> nn.Parameter:
        flat = self.copy if slot.is_multiplied and self.copy is not None else self.weights
        parameter = nn.Parameter(slot.view(flat), requires_grad=trained and slot.is_trained)
        self._set(slot.name, parameter)
        return parameter

    def _set(self, name: str, tensor: Tensor) -> None:
        module, _, attribute = name.rpartition(".")
        setattr(self._encoder.get_submodule(module), attribute, tensor)

    def _take_over_buffers(self, freeze_bn: bool) -> None:
        """Copy the module's buffers to the device, and join BatchNorm's statistics into one vector.

        That vector, `running_statistics`, has the means and variances that training updates. All
        other buffers are constants, including the backbone's statistics under `freeze_bn`.
        """
        for name, buffer in list(self._encoder.named_buffers(remove_duplicate=False)):
            dtype = self.weights.dtype if buffer.is_floating_point() else buffer.dtype
            self._set(name, buffer.to(self.weights.device, dtype, copy=True))
        stored = self._encoder.state_dict(keep_vars=True)
        self._buffers = {
            name: buffer
            for name, buffer in self._encoder.named_buffers(remove_duplicate=False)
            if name in stored and not name.endswith("num_batches_tracked")
        }
        # The order matches that of a forward pass's statistics: all means, then all variances.
        moving = [
            name
            for kind in (".running_mean", ".running_var")
            for name in self._buffers
            if name.endswith(kind) and not (freeze_bn and name.startswith("backbone."))
        ]
        statistics = [self._buffers[name] for name in moving]
        self.running_statistics = torch.cat([self.weights[:0], *statistics])
        if moving:
            views = self.running_statistics.split([len(values) for values in statistics])
            self._buffers |= dict(zip(moving, views, strict=True))

    def __call__(self, pixels: Tensor, seeds: Tensor) -> Tensor:
        """Encode uint8 images `[N, H, W, channels]` into the vectors `[N, C]` that the loss takes.

        `seeds` has one seed for each image, which determines its dropout masks.
        """
        return self.finished(self.project(self.features(pixels, seeds)[0])[1])

    def features(self, pixels: Tensor, seeds: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the backbone's pooled features, and for a dense method its feature maps."""
        images = self._normalize(pixels)
        self._context.groups, self._context.seeds = len(images) // self._group_size, seeds
        with self._runtime.autocast():
            if not self._is_fused:
                return self._plain_pass(images)
            features, maps, self._fused_moments = self._fused_pass(images)
        return features, maps if self._is_dense else []

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of the projection head and the predictor for the backbone's features.

        The heads use the same BatchNorm groups as the backbone. This also records the pass's
        BatchNorm statistics for `take_statistics`.
        """
        with self._runtime.autocast():
            projections = self._encoder.head(features)
            predictions = self._encoder.predictor(projections)
        moments = [*self._fused_moments, *(norm.moments for norm in self._swapped_norms)]
        self._fused_moments = []
        statistics = torch.cat(moments, dim=2).mean(0).flatten() if moments else self.weights[:0]
        self.statistics_of_passes.append(statistics)
        return projections, predictions

    def project_patches(self, maps: list[Tensor], grid: torch.Size) -> Tensor:
        """Resize the feature maps to `grid`, and project each cell with the patch head.

        The result is `[N, rows, columns, C]`, and is ready for the loss (see `finished`).
        """
        with self._runtime.autocast():
            return self.finished(self._encoder.patch_head(on_one_grid(maps, grid)))

    def finished(self, outputs: Tensor) -> Tensor:
        """Return a head's outputs as a loss takes them: in fp32, and by default of unit length."""
        outputs = outputs.to(self.weights.dtype)
        return F.normalize(outputs, dim=-1) if self._unit_length else outputs

    def _plain_pass(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        def one_part(images: Tensor, seeds: Tensor) -> tuple[Tensor, list[Tensor]]:
            # Recomputation in the backward pass calls this again, and needs this part's seeds.
            self._context.seeds = seeds
            return self._backbone(images) if self._is_dense else (self._backbone(images), [])

        size, seeds = self._runtime.recomputed_views, self._context.seeds
        if size is None:
            return one_part(images, seeds)
        recomputed = partial(checkpoint, one_part, use_reentrant=False, preserve_rng_state=False)
        features, maps = zip(*map(recomputed, images.split(size), seeds.split(size)), strict=True)
        return torch.cat(features), [torch.cat(parts) for parts in zip(*maps, strict=True)]

    def _fused_pass(self, images: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        choices, backbone = self._runtime.choices, self._encoder.backbone
        assert isinstance(backbone, ResNet)
        norm = GroupedNorm(
            group_size=self._group_size,
            peers=self._context.peers,
            kernels=self._runtime.kernels,
            in_cpp=self._runtime.cpp_batch_norm,
            compiled=choices.batch_norm == "compiled",
            tiles=choices.batch_norm_tiles,
            folded_stages=choices.folded_stages,
            gradient_stream=self.gradient_stream,
        )
        return *backbone.forward_fused(images, norm), norm.moments

    def unfused_backbone(self, images: Tensor, seeds: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run the backbone without the fused ResNet pass, for the start-up check.

        Return its features and feature maps, flattened into one row for each image, and the batch
        mean and variance of each BatchNorm layer.
        """
        self._context.groups, self._context.seeds = len(images) // self._group_size, seeds
        with self._runtime.autocast():
            features, maps = self._plain_pass(images)
        outputs = torch.cat([features, *(each.flatten(1) for each in maps)], dim=1)
        return outputs, [norm.moments for norm in self._swapped_norms if len(norm.moments)]

    def take_statistics(self) -> Tensor:
        """Return the BatchNorm means and variances recorded since the last call, and clear them.

        They are averaged over the step's forward passes and BatchNorm groups, and are laid out like
        `running_statistics`.
        """
        passes, self.statistics_of_passes = self.statistics_of_passes, []
        return torch.stack(passes).mean(0) if len(passes) > 1 else passes[0]

    def parameter(self, name: str) -> Tensor:
        """Return the named parameter that the forward passes compute with, converted to fp32."""
        return self._encoder.get_parameter(name).to(self.weights.dtype)

    def span(self, start: int, end: int) -> tuple[Tensor, Tensor | None]:
        """Return the slice `start:end` of the fp32 weights, and of their 16-bit copy if any."""
        return self.weights[start:end], None if self.copy is None else self.copy[start:end]

    def tensors(self) -> dict[str, Tensor]:
        """Return the fp32 weights and the buffers by name, as live views and not copies."""
        return {slot.name: slot.view(self.weights) for slot in self.slots} | self._buffers

    def refresh_copy(self) -> None:
        if self.copy is not None:
            self.copy.copy_(self.weights)

"""A compiled backbone's first passes, compared with eager ones before the run relies on it."""

from collections.abc import Iterator
from dataclasses import replace
from textwrap import shorten

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import means_of_this_rank
from mocofast.engine.flat_encoder import FlatEncoder
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.models.pretraining_layers import BATCH_NORMS
from mocofast.engine.runtime.passes import Pass, backbone_passes
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.comparison import Gap, Tensors, first_fault, relative_error

# How far rounding moves a result depends on the network, so it is measured: an eager pass is
# repeated on inputs that differ in their last bit. The compiler may be this many times as far off.
_REPEATS, _TIMES_THE_ROUNDING = 3, 3
# And this share more. A gradient jumps when a ReLU's input is within rounding of zero.
_FORWARD_SLACK, _GRADIENT_SLACK = 0.01, 0.1
_LONGEST_FAULT = 240  # Characters. The compiler's errors go on for pages.


def with_checked_backbone(runtime: Runtime, config: Config) -> Runtime:
    """A compiled backbone stays only if it passes on every rank."""
    if runtime.choices.backbone != "compiled":
        return runtime
    # A rank whose compiler fails must not leave the others waiting in a BatchNorm layer.
    with torch.random.fork_rng(devices=[]), means_of_this_rank():
        torch.default_generator.manual_seed(0)
        own = first_fault(_gaps, config, runtime)
    torch.cuda.empty_cache()
    fault = next(filter(None, runtime.ranks.gather_objects(own)), None)
    if fault is None:
        return runtime
    fault = shorten(fault, _LONGEST_FAULT)
    note = f"The compiled backbone FAILED its check: {fault}. It runs uncompiled, which is slower."
    return replace(_uncompiled(runtime), notes=(*runtime.notes, note))


def _uncompiled(runtime: Runtime) -> Runtime:
    return replace(runtime, choices=replace(runtime.choices, backbone="torch"))


def _gaps(config: Config, runtime: Runtime) -> Iterator[Gap]:
    """The compiled passes have the run's own shapes, so the run finds them compiled."""
    encoder = _well_conditioned_encoder(config)
    for shapes in backbone_passes(config, runtime.ranks.size):
        images = _varied_images(config, runtime, shapes)
        group, trained = shapes.group_size, shapes.is_trained
        # One group at a time, since an eager pass takes more memory than the run will.
        eager = FlatEncoder(encoder, config, _uncompiled(runtime), trained)
        wanted = _results(eager, images, group, trained)
        repeats = [
            _errors(_results(eager, _nudged(images), group, trained), wanted)
            for _ in range(_REPEATS)
        ]
        del eager
        compiled = FlatEncoder(encoder, config, runtime, trained)
        found = _results(compiled, images, len(images), trained)
        for name, error in _errors(found, wanted).items():
            rounding = max(errors[name] for errors in repeats)
            slack = _GRADIENT_SLACK if name.startswith("gradient") else _FORWARD_SLACK
            # A result that is mostly rounding, as the gradient of a shift before a BatchNorm, or
            # that is not finite, shows nothing.
            if rounding < 0.5:
                yield Gap(name, "in norm", error, _TIMES_THE_ROUNDING * rounding + slack)


def _well_conditioned_encoder(config: Config) -> Encoder:
    """Scales that start at zero would hide whole branches. Shifts keep most ReLUs switched on."""
    encoder = Encoder(config)
    for vector in encoder.backbone.parameters():
        if vector.squeeze().ndim <= 1:
            vector.detach().uniform_(0.4, 0.6)
    for module in encoder.backbone.modules():
        if isinstance(module, BATCH_NORMS) and module.bias is not None:
            module.bias.detach().mul_(2.5)
    return encoder


def _varied_images(config: Config, runtime: Runtime, shapes: Pass) -> Tensor:
    """Patches of colour, with grain. Plain noise looks alike to a network."""
    count, size = shapes.images, shapes.size
    colors = torch.randint(224, (count, config.data.channels, 4, 4), dtype=torch.uint8)
    patches = F.interpolate(colors, size=size)
    pixels = patches + torch.randint(32, (size, size), dtype=torch.uint8)
    normalize = Normalize(config.augment.mean, config.augment.std, runtime.dtype, runtime.device)
    return normalize(pixels.permute(0, 2, 3, 1).to(runtime.device))


def _nudged(images: Tensor) -> Tensor:
    signs = torch.randint(-1, 2, images.shape[1:]).to(images)
    return images + images * signs * torch.finfo(images.dtype).eps


def _results(encoder: FlatEncoder, images: Tensor, at_a_time: int, trained: bool) -> Tensors:
    """The features, BatchNorm's statistics and, if it is `trained`, each weight's gradient."""
    slots = zip(encoder.trained_slots, encoder.parameters, strict=True)
    weights = {slot.name: weight for slot, weight in slots if trained and slot.part == "backbone"}
    grads = [torch.zeros_like(weight, dtype=encoder.weights.dtype) for weight in weights.values()]
    numbers, outputs = torch.arange(len(images), device=images.device), []
    for part, seeds in zip(images.split(at_a_time), numbers.split(at_a_time), strict=True):
        with torch.set_grad_enabled(trained):
            features, moments = encoder.unfused_backbone(part, seeds)
        outputs.append([features.detach(), *moments])
        if trained:
            # Each feature of each image gets a gradient of its own, the same in any part.
            channels = torch.arange(features.shape[1], device=images.device)
            grad = torch.sin((seeds[:, None] + 1) * (channels + 1)) / len(images) ** 0.5
            new = torch.autograd.grad(features, list(weights.values()), grad.to(features.dtype))
            torch._foreach_add_(grads, new)
    features, *moments = (torch.cat(parts) for parts in zip(*outputs, strict=True))
    return {
        "output": features.to(encoder.weights.dtype),
        **{f"state of BatchNorm layer {n}": each for n, each in enumerate(moments, start=1)},
        **{f"gradient of {name}": grad for name, grad in zip(weights, grads, strict=True)},
    }


def _errors(found: Tensors, wanted: Tensors) -> dict[str, float]:
    return {name: relative_error(found[name], values) for name, values in wanted.items()}

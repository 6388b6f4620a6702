"""Checking a compiled backbone's outputs and gradients against eager ones, before training."""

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
# repeated on inputs that differ in their last bit. The compiled pass may be off by a multiple of
# that.
_REPEATS, _TIMES_THE_ROUNDING = 3, 3
# These relative errors are allowed on top of the measured rounding. Gradients get more, since a
# gradient jumps when a ReLU's input is within rounding of zero.
_FORWARD_SLACK, _GRADIENT_SLACK = 0.01, 0.1
_LONGEST_FAULT = 240  # The limit in characters, since the compiler's errors go on for pages.


def with_checked_backbone(runtime: Runtime, config: Config) -> Runtime:
    """Check a compiled backbone against the eager one, and return the runtime to train with.

    If the check fails on any rank, that runtime has an uncompiled backbone, and a note that says
    why.
    """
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
    """Yield the error of each result of the compiled backbone against eager, with its tolerance.

    The compiled passes have the run's own shapes, so the run does not need to compile them again.
    """
    encoder = _well_conditioned_encoder(config)
    for shapes in backbone_passes(config, runtime.ranks.size):
        images = _varied_images(config, runtime, shapes)
        group, trained = shapes.group_size, shapes.is_trained
        # The eager pass takes one BatchNorm group at a time, since it needs more memory than the
        # run will.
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
            # Skip a result that is not finite, or that is mostly rounding error, such as the
            # gradient of a bias before a BatchNorm. Comparing it would show nothing.
            if rounding < 0.5:
                yield Gap(name, "in norm", error, _TIMES_THE_ROUNDING * rounding + slack)


def _well_conditioned_encoder(config: Config) -> Encoder:
    """Return a new encoder whose scales and biases are set so that errors show in its results.

    Scales that start at zero would hide whole residual branches, so all are made positive. Large
    BatchNorm biases keep most ReLUs active.
    """
    encoder = Encoder(config)
    for vector in encoder.backbone.parameters():
        if vector.squeeze().ndim <= 1:
            vector.detach().uniform_(0.4, 0.6)
    for module in encoder.backbone.modules():
        if isinstance(module, BATCH_NORMS) and module.bias is not None:
            module.bias.detach().mul_(2.5)
    return encoder


def _varied_images(config: Config, runtime: Runtime, shapes: Pass) -> Tensor:
    """Return a normalised batch of random test images, made of coloured blocks with some noise.

    Images of plain noise would all look alike to a network.
    """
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
    """Run the backbone on `images`, and return the tensors to compare, by name.

    They are the features, BatchNorm's statistics and, if `trained` is true, each weight's gradient.
    """
    slots = zip(encoder.trained_slots, encoder.parameters, strict=True)
    weights = {slot.name: weight for slot, weight in slots if trained and slot.part == "backbone"}
    grads = [torch.zeros_like(weight, dtype=encoder.weights.dtype) for weight in weights.values()]
    numbers, outputs = torch.arange(len(images), device=images.device), []
    for part, seeds in zip(images.split(at_a_time), numbers.split(at_a_time), strict=True):
        with torch.set_grad_enabled(trained):
            features, moments = encoder.unfused_backbone(part, seeds)
        outputs.append([features.detach(), *moments])
        if trained:
            # Each feature of each image gets its own gradient, however the batch is split.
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

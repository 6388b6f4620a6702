"""In 16 bits, the fold must be about as close to float64 as the unfolded layers are.

MOCOFAST_PHOTOGRAPHS=FOLDER adds real photographs at full size, and downloads pretrained weights.
"""

import os
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mocofast.engine.models.normalize import Normalize
from mocofast.engine.models.resnet import ResNet
from tests.kernels.fold.block_end import Block, errors, folded, random_block, unfolded
from tests.support import picture, tiny

pytestmark = pytest.mark.usefixtures("bf16_rounds_as_on_a_gpu")

ALLOWED = 1.25
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_form = pytest.mark.parametrize("in_triton", [True, False], ids=["triton", "torch"])
PHOTOGRAPHS = os.environ.get("MOCOFAST_PHOTOGRAPHS")


def device_for(in_triton):
    return "cuda" if in_triton and torch.cuda.is_available() else "cpu"


def ratios(block, dtype, in_triton):
    """Kernels against kernels, or torch against torch."""
    block = block.to(dtype, device_for(in_triton))
    ours, plain = (errors(way(block, in_triton), block) for way in (folded, unfolded))
    # Below this, both are at the rounding of fp32 itself, and a ratio says nothing.
    return {name: ours[name] / max(plain[name], 1e-6) for name in ours}


def blocks_of(network, pixels, names):
    """Each named block's inputs, and the gradients that a contrastive loss sends back to it."""
    blocks = [block for stage in "1234" for block in network.get_submodule(f"layer{stage}")]
    seen, hooks = {}, []

    def note(module, inputs, output):
        seen[module] = inputs[0], output

    for block in blocks:
        hooks += [each.register_forward_hook(note) for each in (block, block.conv1, block.conv3)]
    augment = tiny().augment
    images = Normalize(augment.mean, augment.std, torch.float32, "cpu")(pixels)
    q = torch.nn.functional.normalize(network.train()(images))
    loss = torch.nn.functional.cross_entropy(q @ q.detach().T / 0.2, torch.arange(len(q)))
    for hook in hooks:
        hook.remove()

    found = {}
    for name in names:
        block = network.get_submodule(name)
        next_conv = blocks[blocks.index(block) + 1].conv1
        leaves = {"a": seen[block.conv3][0], "x": seen[block][0], "next_w": next_conv.weight}
        branches = {"": (block.conv3, block.bn3)} | (
            {"x": block.downsample} if block.downsample else {}
        )
        for prefix, (conv, norm) in branches.items():
            leaves |= {f"{prefix}w": conv.weight, f"{prefix}gamma": norm.weight}
            leaves[f"{prefix}beta"] = norm.bias
        y, following = seen[block][1], seen[next_conv][1]
        whole, of_following = torch.autograd.grad(loss, [y, following], retain_graph=True)
        of_skip = whole - torch.autograd.grad(following, y, of_following, retain_graph=True)[0]
        # As a loss scale would: without it, fp16 gradients are too small on either path.
        grads = [grad * 0.01 / whole.std() for grad in (of_skip, of_following)]
        found[name] = Block(leaves, grads, len(pixels) // 2, block.stride)
    return found


@cache
def small_blocks(constant):
    pixels = torch.from_numpy(np.stack([picture(seed, 64, 64) for seed in range(8)]))
    if constant:
        pixels[:4] = 200
    torch.manual_seed(0)
    return blocks_of(ResNet("resnet50"), pixels, ["layer1.2", "layer2.0"])


@each_dtype
@each_form
@pytest.mark.parametrize("constant", [False, True], ids=["pictures", "a constant image"])
def test_blocks_of_a_fresh_network(dtype, in_triton, constant):
    for name, block in small_blocks(constant).items():
        found = ratios(block, dtype, in_triton)
        assert max(found.values()) <= ALLOWED, (name, found)


def dead_channels(leaves):
    leaves["a"][:, :3] = 0
    leaves["x"][:, :3] = 0
    leaves["w"][5] = 0
    leaves["gamma"][7] = 0


def a_mean_far_above_the_spread(leaves):
    leaves["a"] += 30
    leaves["x"] += 30


@each_dtype
@each_form
@pytest.mark.parametrize("spoil", [dead_channels, a_mean_far_above_the_spread])
def test_hard_inputs(dtype, in_triton, spoil):
    block = random_block((8, 64, 14, 14), 256, 4, projected=64, following=64)
    spoil(block.leaves)
    block = block._replace(grads=[0.01 * grad for grad in block.grads])
    found = ratios(block, dtype, in_triton)
    assert max(found.values()) <= ALLOWED, found


@each_form
def test_a_large_mean_costs_the_inputs_gradient_nothing(in_triton):
    """The unfolded layers are no yardstick here: they lose most of their digits to it."""

    def error():
        on_device = block.to(torch.bfloat16, device_for(in_triton))
        return errors(folded(on_device, in_triton), on_device)["da"]

    block = random_block((4, 64, 5, 5), 256, 2)
    before = error()
    block.leaves["a"] += 30
    assert error() <= ALLOWED * before


@pytest.mark.skipif(not PHOTOGRAPHS, reason="set MOCOFAST_PHOTOGRAPHS to a folder of photographs")
@pytest.mark.parametrize("weights", ["fresh", "resnet50.a1_in1k"])
def test_photographs(weights):
    network = ResNet("resnet50")
    if weights != "fresh":
        state = pytest.importorskip("timm").create_model(weights, True, num_classes=0).state_dict()
        network.load_state_dict(state)
    files = sorted(Path(PHOTOGRAPHS).iterdir())[:8]
    pixels = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files])
    names = [
        f"layer{stage}.{n}" for stage, depth in enumerate((3, 4, 6, 2), 1) for n in range(depth)
    ]
    worst = []
    for name, block in blocks_of(network, torch.from_numpy(pixels), names).items():
        for dtype, in_triton in product((torch.bfloat16, torch.float16), (True, False)):
            found = ratios(block, dtype, in_triton)
            worst.append(max(found.values()))
            print(name, dtype, in_triton, {key: round(ratio, 2) for key, ratio in found.items()})
    assert max(worst) <= ALLOWED

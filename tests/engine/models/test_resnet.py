import pytest
import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from mocofast import load_backbone
from mocofast.engine.models import grouped_norm
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.grouped_norm import GroupedNorm
from mocofast.engine.models.resnet import ResNet
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import batch_norm_relu_reference
from mocofast.kernels.dispatch import INTERPRETED
from tests.support import shallow_resnet50, tiny


def fused_pass(encoder, images, norm):
    output = encoder.head(encoder.backbone.forward_fused(images, norm)[0])
    return output, torch.cat(norm.moments, dim=2).mean(0)


def reference_layer(*args, **options):
    return batch_norm_relu_reference(*args)


@pytest.mark.skipif(not INTERPRETED, reason="tests/gpu covers the compiled kernels")
@pytest.mark.parametrize(
    "model", [{"model.arch": "resnet50"}, {"model.stem": "cifar", "data.image_size": 17}], ids=str
)
@pytest.mark.usefixtures("all_blocks")
def test_a_whole_resnet_through_the_kernels_matches_the_plain_one(model, monkeypatch):
    shallow_resnet50(monkeypatch)
    config = tiny(changes={"data.image_size": 49, "moco.dim": 16, **model})
    torch.manual_seed(0)
    encoder, size = Encoder(config), config.data.image_size
    for name, parameter in encoder.named_parameters():
        if "bn3.weight" in name:  # Damps the chaos of a random ResNet-50, as training would.
            parameter.data.fill_(0.2)
    images = torch.randn(8, 3, size, size).contiguous(memory_format=torch.channels_last)
    grad_out = torch.randn(8, 16)

    def results(layer, dtype):
        monkeypatch.setattr(grouped_norm, "batch_norm_relu", layer)
        norm = GroupedNorm(group_size=4, kernels=frozenset({"batch_norm"}))
        output, statistics = fused_pass(encoder.to(dtype), images.to(dtype), norm)
        grads = torch.autograd.grad(output, encoder.parameters(), grad_out.to(dtype))
        return output, statistics, *grads

    # An input within rounding of zero can take either side of a ReLU, and one such flip moves
    # all earlier gradients. So the plain network takes the kernels' side there, and only there.
    gates = []

    def recording(*args, **kwargs):
        activation, moments = batch_norm_relu(*args, **kwargs)
        gates.append(activation.main > 0)
        return activation, moments

    def relu_with_the_same_ties(y):
        gate = gates.pop(0)
        return y * (torch.where(y.abs() < 1e-4, gate, y > 0) if gate.shape == y.shape else y > 0)

    actual = results(recording, torch.float32)
    monkeypatch.setattr(torch.Tensor, "relu_", relu_with_the_same_ties)
    wanted = results(reference_layer, torch.float64)
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(actual, wanted, strict=True)]
    assert max(errors[:2]) < 1e-5
    assert max(errors[2:]) < 1e-4


@pytest.mark.parametrize("arch", ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])
@pytest.mark.usefixtures("real_resnet")
def test_backbones_have_torchvisions_names_and_shapes(arch):
    with torch.device("meta"):
        ours, theirs = ResNet(arch).state_dict(), torchvision.models.get_model(arch).state_dict()
    wanted = {name: t.shape for name, t in theirs.items() if not name.startswith("fc.")}
    assert {name: t.shape for name, t in ours.items()} == wanted


@pytest.mark.parametrize(("stem", "size"), [("cifar", 32), ("imagenet", 64)])
def test_the_small_resnets_cost_follows_its_pixels_and_its_tensors_name_it(stem, size, tmp_path):
    backbone, flops = ResNet("resnet8", stem).eval(), []
    for side in (size // 2, size):
        with FlopCounterMode(display=False) as counter:
            features = backbone(images := torch.randn(1, 3, side, side))
        flops.append(counter.get_total_flops())
    assert features.shape == (1, 128) and flops[1] == 4 * flops[0]
    torch.save(backbone.state_dict(), tmp_path / "plain.pt")
    torch.testing.assert_close(load_backbone(tmp_path / "plain.pt")(images), features)


@pytest.mark.parametrize(
    ("arch", "features", "millions"), [("resnet50x2", 4096, 94), ("resnet50x4", 8192, 375)]
)
def test_wide_backbones_have_the_papers_sizes(arch, features, millions):
    with torch.device("meta"):
        backbone = ResNet(arch)
        assert backbone(torch.empty(2, 3, 64, 64)).shape == (2, features)
    assert round(sum(p.numel() for p in backbone.parameters()) / 1e6) == millions

"""Each kind of backbone's feature maps, against its own library's."""

import pytest
import timm
import torch

from mocofast.engine.models.feature_maps import features_and_maps, map_widths
from mocofast.engine.models.resnet import ResNet

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.mark.usefixtures("real_resnet")
@pytest.mark.parametrize("name", ["resnet18", "test_efficientnet", "test_convnext"])
@torch.no_grad()
def test_a_convolutional_networks_maps_are_the_last_three_of_timms_features_only(name):
    backbone = ResNet(name) if name == "resnet18" else timm.create_model(name, num_classes=0)
    theirs = timm.create_model(name, features_only=True).eval()
    values = backbone.eval().state_dict().values()  # In the same order, under flattened names.
    theirs.load_state_dict(dict(zip(theirs.state_dict(), values, strict=False)))
    features, maps = features_and_maps(backbone, IMAGES)
    torch.testing.assert_close(maps, theirs(IMAGES)[-3:])
    torch.testing.assert_close(features, backbone(IMAGES))


@torch.no_grad()
def test_a_vits_map_holds_its_final_patch_tokens():
    vit = timm.create_model("test_vit", num_classes=0, img_size=(64, 96)).eval()
    (patches,) = features_and_maps(vit, IMAGES)[1]
    assert patches.shape[2:] == (4, 6)
    torch.testing.assert_close(patches.flatten(2).mT, vit.forward_features(IMAGES)[:, 1:])


@pytest.mark.parametrize("name", ["resnet8", "resnet18", "resnet50"])
def test_a_resnet_states_the_widths_of_its_maps(name):
    backbone = ResNet(name)
    assert map_widths(backbone, name, 3, 32) == backbone.map_widths and backbone.training

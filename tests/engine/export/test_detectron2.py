import pytest
import torch
import yaml
from PIL import Image

from mocofast.cli import main
from mocofast.engine.models.resnet import ResNet
from tests.engine.weights.owners import varied


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (2, None), (3, "RGB"), (6, None)])
def test_detectron2_reads_the_weights_channels_or_stops(channels, mode, tmp_path, capsys):
    """Its loader converts each image with Pillow, to the mode in `INPUT.FORMAT`."""
    torch.save(
        varied(ResNet("resnet18", "imagenet", False, channels)).state_dict(), tmp_path / "w.pt"
    )
    assert (
        main(["export", f"{tmp_path}/w.pt", "--format=detectron2", f"--out={tmp_path}/d.pkl"]) == 0
    )
    settings = yaml.safe_load((tmp_path / "d.yaml").read_text())
    assert len(settings["MODEL"]["PIXEL_MEAN"]) == channels
    assert ("dataset mapper" in capsys.readouterr().out) == (mode is None)
    image = Image.new("RGB", (2, 2))
    if mode:
        assert image.convert(settings["INPUT"]["FORMAT"]).mode == mode
    else:
        with pytest.raises(ValueError):
            image.convert(settings["INPUT"]["FORMAT"])

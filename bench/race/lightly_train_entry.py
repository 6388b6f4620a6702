"""Run lightly-train's distillation with our student and teacher, to compare it with a race's runs.

    python -m mocofast.bench.race.lightly_train_entry IMAGES OUT TEACHER --epochs 2 ...

It needs `pip install lightly-train`. It prints the time that training took, and saves the student
as `OUT/student.pth`, which `mocofast eval` scores as it scores any other weights.
"""

import argparse
import os
import time
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.engine.config import Config
from mocofast.engine.models.backbones import make_backbone
from mocofast.engine.models.feature_maps import features_and_maps, map_widths
from mocofast.engine.weights.input_settings import with_input_settings
from mocofast.engine.weights.loading import load_backbone


class Wrapped(nn.Module):
    """An adapter that gives one of our backbones the model interface that lightly-train expects.

    It resizes each view to `size`, the backbone's own resolution.
    """

    def __init__(self, backbone: nn.Module, size: int) -> None:
        super().__init__()
        self.backbone, self._size = backbone, size
        self._width = map_widths(backbone, "The backbone", 3, size)[-1]

    def forward_features(self, x: Tensor) -> dict[str, Tensor]:
        if x.shape[-1] != self._size:
            x = F.interpolate(x, self._size, mode="bicubic")
        pooled, maps = features_and_maps(self.backbone, x)
        return {"features": maps[-1], "cls_token": pooled}

    def forward_pool(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"pooled_features": x["cls_token"][..., None, None]}

    def feature_dim(self) -> int:
        return self._width

    def get_model(self) -> nn.Module:
        return self.backbone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in "images", "out", "teacher":
        parser.add_argument(name)
    parser.add_argument("--arch", default="resnet8")
    sizes = {"image_size": 64, "teacher_size": 112, "batch_size": 128, "epochs": 1, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--optim", default="auto")
    parser.add_argument("--lr", type=float, help="by default, lightly-train's own")
    arguments = parser.parse_args()

    # Otherwise lightly-train would report the run to its makers.
    os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask PyPI for a newer version.
    lightly_train = import_module("lightly_train")
    size = arguments.image_size
    config = Config().override({"model.arch": arguments.arch, "data.image_size": size})
    torch.manual_seed(arguments.seed)
    student, start = make_backbone(config), time.perf_counter()
    lightly_train.pretrain(
        out=arguments.out,
        data=arguments.images,
        model=Wrapped(student, size),
        method_args={"teacher": Wrapped(load_backbone(arguments.teacher), arguments.teacher_size)},
        transform_args={"image_size": (size, size)},
        optim=arguments.optim,
        optim_args={"lr": arguments.lr} if arguments.lr else None,
        epochs=arguments.epochs,
        batch_size=arguments.batch_size,
        num_workers="auto" if torch.cuda.is_available() else 0,
        seed=arguments.seed,
    )
    print(f"{(time.perf_counter() - start) / 60:.2f} minutes")
    weights = with_input_settings(student.cpu().state_dict(), config)
    torch.save(weights, Path(arguments.out, "student.pth"))


if __name__ == "__main__":
    main()

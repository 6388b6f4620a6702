"""Train a small segmentation model on a backbone that was exported to timm.

    mocofast export runs/dense --format timm --out backbone
    python examples/segmenter.py backbone shapes/scenes --classes 7

The dataset's folders `train` and `val` each hold `images/` and `masks/`, and all images have one
size. The script needs only torch, torchvision and timm, so you can copy it into your own project.
"""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import pil_to_tensor

NO_CLASS = 255


class Segmenter(nn.Module):
    """A backbone with a small feature pyramid. It maps uint8 images to each pixel's logits."""

    def __init__(self, folder: str, classes: int, width: int = 64) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            f"local-dir:{folder}", pretrained=True, features_only=True, out_indices=(-3, -2, -1)
        )
        # The export records the normalisation that the backbone was trained with.
        for name in "mean", "std":
            values = torch.tensor(self.backbone.pretrained_cfg[name])
            self.register_buffer(name, 255 * values[:, None, None])
        stages = self.backbone.feature_info.channels()
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in stages)
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, classes, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone((images - self.mean) / self.std)
        merged = sum(
            F.interpolate(lateral(each), maps[0].shape[2:], mode="bilinear")
            for lateral, each in zip(self.laterals, maps, strict=True)
        )
        return F.interpolate(self.head(merged), images.shape[2:], mode="bilinear")


def batches(folder: Path, shuffle: bool) -> DataLoader:
    """Return a loader of the folder's images and masks, which are all held in memory."""
    pairs = [
        (
            pil_to_tensor(Image.open(file).convert("RGB")),
            pil_to_tensor(Image.open(folder / "masks" / f"{file.stem}.png"))[0].long(),
        )
        for file in sorted((folder / "images").glob("[!.]*"))
    ]
    return DataLoader(pairs, batch_size=16, shuffle=shuffle)


def train(model: Segmenter, loader: DataLoader, epochs: int, device: str) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, epochs * len(loader))
    for epoch in range(1, epochs + 1):
        for images, masks in loader:
            logits = model(images.to(device))
            loss = F.cross_entropy(logits, masks.to(device), ignore_index=NO_CLASS)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


@torch.no_grad()
def mean_iou(model: Segmenter, loader: DataLoader, classes: int, device: str) -> float:
    """Return the mean intersection over union, in percent, of the classes that the masks hold."""
    confusion = torch.zeros(classes, classes)
    for images, masks in loader:
        predicted = model.eval()(images.to(device)).argmax(1).cpu()
        pairs = (masks * classes + predicted)[masks != NO_CLASS]
        confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
    right, true = confusion.diag(), confusion.sum(1)
    return 100 * float((right / (true + confusion.sum(0) - right))[true > 0].mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("backbone", help="the folder that `mocofast export --format timm` wrote")
    parser.add_argument("dataset", type=Path, help="the folder that holds `train` and `val`")
    parser.add_argument("--classes", type=int, required=True, help="including the background")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default="segmenter.pt", help="a new file for the model's weights")
    arguments = parser.parse_args()
    if Path(arguments.out).exists():
        parser.error(f"{arguments.out} exists already. Name another file with --out.")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Segmenter(arguments.backbone, arguments.classes).to(device)
    train(model, batches(arguments.dataset / "train", shuffle=True), arguments.epochs, device)
    torch.save(model.state_dict(), arguments.out)
    val = batches(arguments.dataset / "val", shuffle=False)
    print(f"mIoU {mean_iou(model, val, arguments.classes, device):.1f}%. Wrote {arguments.out}.")

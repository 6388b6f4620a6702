"""Draw the example images that the walkthroughs use, so that they need no dataset of your own.

    python examples/shapes.py shapes

The new folder holds JPEGs of six kinds of shape, in random colours, on cluttered backgrounds:

    photos/                 2,000 images of one shape each, with no labels
    train/CLASS/            20 labelled images of each class
    val/CLASS/              100 other labelled images of each class
    new/                    6 images to label
    scenes/train/images/    320 images of several shapes each, with masks in scenes/train/masks/
    scenes/val/images/      80 other scenes, with masks in scenes/val/masks/
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# An outline is the distances of its corners from its centre, at equal angles. In a mask, 0 is the
# background, and the classes are numbered from 1 in this order.
OUTLINES = {
    "circle": [1.0] * 40,
    "diamond": [1.0, 0.5] * 2,
    "flower": [0.75 + 0.25 * np.cos(corner * np.pi / 6) for corner in range(72)],
    "square": [1.0] * 4,
    "star": [1.0, 0.4] * 5,
    "triangle": [1.0] * 3,
}
CLASSES = list(OUTLINES)
PHOTO_SIZE, SCENE_SIZE = 64, 112


def clouds(rng: np.random.Generator, size: int, brightness: float) -> Image.Image:
    cells = rng.integers(2, 12)
    colours = brightness + rng.uniform(-45, 45, 3) + rng.normal(0, 22, (cells, cells, 3))
    small = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
    return small.resize((size, size), Image.Resampling.BICUBIC)


def draw(
    rng: np.random.Generator, size: int, shapes: list[tuple[str, float, float, float]]
) -> tuple[Image.Image, Image.Image]:
    """Return an image and its mask. A shape is its class, its centre's x and y, and its radius.

    Positions and radii are fractions of the image's side.
    """
    background, foreground = rng.permutation([75, 180])
    image, mask = clouds(rng, size, background), Image.new("L", (size, size))
    for name, x, y, radius in shapes:
        distances = np.array(OUTLINES[name])
        angles = 2 * np.pi * (np.arange(len(distances)) / len(distances) + rng.random())
        corners = size * (complex(x, y) + radius * distances * np.exp(1j * angles))
        area = Image.new("1", image.size)
        ImageDraw.Draw(area).polygon([(corner.real, corner.imag) for corner in corners], fill=1)
        image.paste(clouds(rng, size, foreground), mask=area)
        mask.paste(CLASSES.index(name) + 1, mask=area)
    return image, mask


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=90)


def write_shapes(folder: Path, share: float) -> None:
    rng = np.random.default_rng(0)
    for part, count in {"photos": 2000, "train": 120, "val": 600, "new": 6}.items():
        for number in range(max(len(CLASSES), round(count * share))):
            name = CLASSES[number % len(CLASSES)]
            x, y = rng.uniform(0.4, 0.6, 2)
            image, _ = draw(rng, PHOTO_SIZE, [(name, x, y, rng.uniform(0.25, 0.4))])
            subfolder = name if part in ("train", "val") else ""
            save(image, folder / part / subfolder / f"{number:04d}.jpg")
    quarters = np.array([(0.27, 0.27), (0.73, 0.27), (0.27, 0.73), (0.73, 0.73)])
    for part, count in {"train": 320, "val": 80}.items():
        for number in range(round(count * share)):
            centres = rng.permutation(quarters)[:3] + rng.uniform(-0.06, 0.06, (3, 2))
            shapes = [(rng.choice(CLASSES), x, y, rng.uniform(0.17, 0.26)) for x, y in centres]
            image, mask = draw(rng, SCENE_SIZE, shapes)
            save(image, folder / "scenes" / part / "images" / f"{number:04d}.jpg")
            save(mask, folder / "scenes" / part / "masks" / f"{number:04d}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="the folder to create")
    parser.add_argument("--share", type=float, default=1, help="draw only this share of the images")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already. Name a new folder.")
    write_shapes(arguments.folder, arguments.share)

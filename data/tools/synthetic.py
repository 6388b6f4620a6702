"""Generated JPEGs of labelled patterns, for the demo and for benchmarks that have no dataset."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from mocofast.data.randomness import Floats

# Each maps phases along x and y to a wave that is positive where the foreground shows.
PATTERNS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "rows": lambda x, y: np.sin(y),
    "columns": lambda x, y: np.sin(x),
    "checks": lambda x, y: np.sin(0.7 * x) * np.sin(0.7 * y),
    "dots": lambda x, y: np.sin(x) + np.sin(y) - 1,
    "diagonals": lambda x, y: np.sin((x + y) / 2**0.5),
    "plain": lambda x, y: np.sin(x / 16) * np.sin(y / 16),
}


def write_patterns(folder: Path, count: int, size: tuple[int, int], seed: int) -> Path:
    """`count` images in class folders. Colours, scale and tilt are random, and say nothing."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[: size[0], : size[1]] / min(size)
    for number in range(count):
        name = list(PATTERNS)[number % len(PATTERNS)]
        tilt, frequency = rng.uniform(-0.15, 0.15), 2 * np.pi * rng.uniform(4, 7)
        x = frequency * (columns + tilt * rows) + rng.uniform(0, 100)
        y = frequency * (rows - tilt * columns) + rng.uniform(0, 100)
        contrast = rng.choice([-1, 1]) * rng.uniform(15, 45)
        pixels = rng.uniform(45, 210, 3) + contrast * np.tanh(3 * PATTERNS[name](x, y))[..., None]
        pixels += rng.normal(0, 8, (*size, 1))
        (folder / name).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(folder / name / f"{number:05d}.jpg", quality=92)
    return folder

"""Generated JPEGs of labelled patterns, for the demo and for benchmarks that have no dataset."""

from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from mocofast.base.errors import UsageError
from mocofast.data.randomness import Floats

# Each pattern maps phases along x and y to a wave that is positive where the foreground shows.
PATTERNS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "rows": lambda x, y: np.sin(y),
    "columns": lambda x, y: np.sin(x),
    "checks": lambda x, y: np.sin(0.7 * x) * np.sin(0.7 * y),
    "dots": lambda x, y: np.sin(x) + np.sin(y) - 1,
    "diagonals": lambda x, y: np.sin((x + y) / 2**0.5),
    "plain": lambda x, y: np.sin(x / 16) * np.sin(y / 16),
}


def write_patterns(folder: Path, count: int, size: tuple[int, int], seed: int) -> Path:
    """Write `count` synthetic JPEGs into `folder`, with one class folder for each pattern.

    `size` is the height and width. Colours, scale and tilt are random, and reveal nothing about the
    class. Return `folder`.
    """
    if others := {path.name for path in folder.glob("[!.]*")} - set(PATTERNS):
        raise UsageError(
            f"{folder} holds {min(others)}, which mocofast did not generate. Use another --out."
        )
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
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            encoded := BytesIO(), "JPEG", quality=92
        )
        file = folder / name / f"{number:05d}.jpg"
        if file.exists() and not encoded.getvalue().startswith(file.read_bytes()):
            raise UsageError(f"{file} is not the image that would be generated. Use another --out.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encoded.getvalue())
    return folder

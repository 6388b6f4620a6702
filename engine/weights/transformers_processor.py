"""Finding the input that a transformers model expects, by running its own image processor.

Processors have many colour settings, with different defaults in each class, and some ignore a
setting that their file states. So the settings are not interpreted. Solid colours are passed
through the processor, and the normalisation and the order of the channels are read off the result.
"""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mocofast.base.errors import UsageError
from mocofast.engine.models.transformers_families import Family
from mocofast.engine.models.transformers_model import library
from mocofast.engine.weights.hub import PROCESSOR_FILES

_GREY = 51  # A level between black and white, which shows whether the mapping is linear.


class ModelInput(NamedTuple):
    settings: dict[str, Any]  # The config keys that the processor determines.
    is_bgr: bool = False


def read_processor(folder: Path, family: Family, channels: int) -> ModelInput:
    try:
        if (processor := _processor(folder, family, channels)) is None:
            return ModelInput({})
        settings = _size(processor)
        if processor.do_normalize and np.size(processor.image_mean) not in (1, channels):
            return ModelInput(settings)  # That mean is left over from an RGB model.
        levels = np.array([[0] * channels, [_GREY] * channels, *(255 * np.eye(channels))])
        black, grey, *single_channels = _processed(processor, levels.astype(np.uint8))
    except (OSError, ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"transformers cannot use the image processor in {folder}: {cause}",
            f"Restore the {PROCESSOR_FILES[0]} that the model was saved with.",
        ) from error

    # Entry [i, j] is how much input channel i raises output channel j.
    gains = np.array(single_channels) - black
    is_bgr = channels == 3 and not gains[0, 0]
    if is_bgr:
        gains, black, grey = gains[:, ::-1], black[::-1], grey[::-1]
    gain = gains.diagonal()
    is_linear = np.allclose(grey, black + gain * _GREY / 255, rtol=1e-4, atol=1e-4)
    if not (is_linear and (gain > 0).all() and np.array_equal(gains, np.diag(gain))):
        raise UsageError(
            f"The image processor in {folder} does more to the colours than to normalise each "
            "channel. Wrap the model and those steps in a module of your own: see docs/own.md."
        )
    settings |= {"augment.mean": _rounded(-black / gain), "augment.std": _rounded(1 / gain)}
    return ModelInput(settings, is_bgr)


def _processor(folder: Path, family: Family, channels: int) -> Any:
    transformers = library()
    if any((folder / name).exists() for name in PROCESSOR_FILES):
        automatic = import_module("transformers.models.auto.image_processing_auto")
        return automatic.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    if family.usual_processor and channels == 3:
        return getattr(transformers, family.usual_processor)()
    return None


def _size(processor: Any) -> dict[str, Any]:
    described = processor.to_dict()
    size = (described.get("do_center_crop") and described.get("crop_size")) or described.get("size")
    return {"data.image_size": min(filter(None, dict(size).values()))} if size else {}


def _processed(processor: Any, colours: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return the processor's output value for each of the solid colours `[N, channels]`."""
    images = [np.tile(colour, (8, 8, 1)) for colour in colours]
    outputs = processor(
        images,
        do_resize=False,
        do_center_crop=False,
        do_convert_rgb=False,
        input_data_format="channels_last",
        return_tensors="pt",
    )
    return np.asarray(outputs["pixel_values"][:, :, 0, 0], np.float64)


def _rounded(values: NDArray[np.float64]) -> list[float]:
    """Drop float32's rounding errors, so that a mean of 0.485 is stored as 0.485."""
    return [float(f"{value:.6g}") + 0.0 for value in values]

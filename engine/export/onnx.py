"""Exporting a backbone or a saved classifier as an ONNX model.

The model maps normalised `images` `[N, C, H, W]`, of any batch size, to `features`, or for a
classifier to `logits`.
"""

import json
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.base.marks import add_mark
from mocofast.engine.weights.input_settings import input_settings
from mocofast.engine.weights.pretrained import Pretrained

INPUT = "images"


def write_onnx(pretrained: Pretrained, path: Path, _: Path) -> Callable[[Tensor], Tensor]:
    if missing := [name for name in ("onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UsageError(
            f"This export needs {missing[0]}. Install it: pip install 'mocofast[onnx]'"
        )
    import onnxruntime

    config, size = pretrained.config, pretrained.config.data.image_size
    output = "logits" if pretrained.classifier else "features"
    with warnings.catch_warnings(action="ignore"):  # The exporter warns about torch's internals.
        program = torch.onnx.export(
            pretrained.with_classifier(),
            # The export is checked with a batch of 2, which shows that the batch size is dynamic.
            (torch.zeros(3, config.data.channels, size, size),),
            input_names=[INPUT],
            output_names=[output],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    for key, value in input_settings(config).items():
        program.model.metadata_props[key.partition(".")[2]] = json.dumps(value)
    if pretrained.classifier:
        program.model.metadata_props["classes"] = json.dumps(pretrained.classifier.classes)
    program.model.metadata_props["centre_crop"] = json.dumps(config.data.centre_crop_share)
    program.save(path)
    with path.open("r+b") as file:
        add_mark(file, "weights", "onnx")
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run([output], {INPUT: images.numpy()})[0])

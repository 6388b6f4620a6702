"""The work of the `export` command, which writes a backbone in another library's format.

Each export is read back and checked before its files are moved into place.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.files import naming_a_full_disk
from mocofast.base.marks import Kind, marked_file
from mocofast.base.outputs import Output, local_path
from mocofast.engine.config import Config
from mocofast.engine.export.detectron2 import write_detectron2
from mocofast.engine.export.onnx import write_onnx
from mocofast.engine.export.safetensors_file import write_safetensors
from mocofast.engine.export.transformers_folder import write_transformers
from mocofast.engine.models.backbones import feature_width, timm_form
from mocofast.engine.models.vit import TIMM_FORMS
from mocofast.engine.weights.authors_layout import to_authors_layout
from mocofast.engine.weights.authors_v3_layout import to_authors_v3_layout
from mocofast.engine.weights.classifier_file import ClassifierLayer
from mocofast.engine.weights.hub import DESCRIPTION, PREPROCESSING, WEIGHTS
from mocofast.engine.weights.input_settings import ENTRY, input_settings, with_input_settings
from mocofast.engine.weights.loading import load_at_size
from mocofast.engine.weights.pretrained import Pretrained, with_prefix_removed

# A writer takes the weights, the temporary path to write to, and the path that the files will have
# in the end. It returns a `Model` that computes features from the written files alone.
Model = Callable[[Tensor], Tensor]
_TOLERANCE = 1e-4
# These formats keep a saved classifier's linear layer. The others get only its backbone.
_FORMATS_WITH_A_CLASSIFIER = "onnx", "timm"
_FOLDERS = {"timm": [DESCRIPTION], "transformers": [DESCRIPTION, PREPROCESSING]}


class Exported(NamedTuple):
    files: list[Path]
    feature_error: float  # The export's largest output error, relative to the largest output.
    input_settings: dict[str, Any]
    classes: list[str]  # The class name of each logit. It is empty for a plain backbone.


def export(
    format: str,
    out: str,
    checkpoint: str,
    arch: str | None,
    image_size: int | None,
    overwrite: bool,
) -> Exported:
    guard = partial(Output, overwrite=overwrite, inputs=[checkpoint])
    final = local_path(out).absolute()
    targets = _targets(format, final, guard)
    pretrained = load_at_size(checkpoint, arch, image_size)
    _require_supported(pretrained.config, format)
    if format not in _FORMATS_WITH_A_CLASSIFIER:
        pretrained = replace(pretrained, classifier=None)
    size = 64 if pretrained.config.model.resnet and format != "onnx" else None
    size = size or pretrained.config.data.image_size
    folder = final if format in _FOLDERS else final.parent
    with _staging_folder(folder) as staging, naming_a_full_disk(final), torch.no_grad():
        staged = staging if format in _FOLDERS else staging / final.name
        exported = _WRITERS[format](pretrained, staged, final)
        shape = 2, pretrained.config.data.channels, size, size
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        expected = pretrained.with_classifier()(images)
        error = ((exported(images) - expected).abs().max() / expected.abs().max()).item()
        if not error <= _TOLERANCE:
            raise TrainingError(
                f"The exported features differ by {error:.1e}. Nothing was written."
            )
        # There may be files besides the `targets`: ONNX puts weights of over 2 GB in a second one.
        landing = {
            file: (targets.get(file.name) or guard(folder / file.name, "weights")).path
            for file in sorted(staging.iterdir())
        }
        # Without the sync, a power cut could leave an empty file in place of an older one.
        for file in landing:
            with file.open("rb") as written:
                os.fsync(written.fileno())
        for file, target in landing.items():
            shutil.move(file, target)
    classes = pretrained.classifier.classes if pretrained.classifier else []
    return Exported(list(landing.values()), error, input_settings(pretrained.config), classes)


@contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a new temporary folder inside `parent`, and remove it afterwards.

    Its name is chosen before it is created, so that a signal just after its creation cannot leave
    it behind.
    """
    folder = parent / f".export-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _targets(format: str, out: Path, guard: Callable[..., Output]) -> dict[str, Output]:
    """Return a checked `Output` for each file that the export will write, by file name."""
    files: dict[Path, Kind] = {out: "weights"}
    if format in _FOLDERS:
        if out.is_file():
            raise UsageError(f"--out {out} is a file. Name a new folder.")
        files = {out / WEIGHTS[0]: "weights"}
        files |= dict.fromkeys((out / name for name in _FOLDERS[format]), "settings")
    elif format == "detectron2":
        if out.suffix != ".pkl":
            raise UsageError(
                f"Detectron2 knows this format by its suffix. Use --out {out.stem}.pkl."
            )
        files[out.with_suffix(".yaml")] = "settings"
    elif format == "moco" and out.suffix == ".safetensors":
        raise UsageError("The authors' layout holds more than tensors. Use --out NAME.pth.tar.")
    return {
        file.name: guard(file, kind, flag="--out" if file == out else "The export's")
        for file, kind in files.items()
    }


def _require_supported(config: Config, format: str) -> None:
    model = config.model
    is_standard = model.stem == "imagenet" and model.width == 1
    layout = None if model.head == "none" else config.moco.method.authors_layout
    is_authors_vit, has_authors_heads = model.arch in TIMM_FORMS and layout == "v3", bool(layout)
    supported = {
        "torchvision": is_standard and model.resnet,
        "timm": is_standard and model.is_timms,
        "transformers": model.is_transformers,
        "state_dict": True,
        "detectron2": model.stem == "imagenet" and model.resnet not in (None, "resnet8"),
        "moco": has_authors_heads and ((is_standard and model.resnet) or is_authors_vit),
        "onnx": True,
    }
    if not supported[format]:
        others = " or ".join(name for name, fits in supported.items() if fits)
        stem = "" if model.stem == "imagenet" else f" with the {model.stem} stem"
        if format == "moco" and not has_authors_heads:
            stem += " with this run's heads"
        raise UsageError(
            f"{format} has no {model.arch}{stem}. Use --format {others}, or mocofast.load_backbone."
        )


def _stock_backbone(config: Config, weights: dict[str, Tensor]) -> Model:
    """Load `weights` into torchvision's own ResNet, or for another backbone into timm's model."""
    if config.model.resnet:
        model = torchvision.models.get_model(config.model.resnet)
        model.conv1 = nn.Conv2d(config.data.channels, model.conv1.out_channels, 7, 2, 3, bias=False)
    else:
        import timm

        name, arguments = timm_form(config)
        model = timm.create_model(name, num_classes=0, **arguments)
    model.fc = nn.Identity()
    model.load_state_dict(weights, strict=True)
    backbone: Model = model.eval()
    return backbone


def _write_torchvision(pretrained: Pretrained, path: Path, _: Path) -> Model:
    return _stock_backbone(pretrained.config, _saved_and_read_back(pretrained, path))


def _write_state_dict(pretrained: Pretrained, path: Path, _: Path) -> Model:
    """Write the backbone's own state dict, of any architecture, and return the reloaded model."""
    saved = _saved_and_read_back(pretrained, path)
    tensors = {f"query.backbone.{name}": tensor for name, tensor in saved.items()}
    return Pretrained(pretrained.config, tensors).backbone()


def _saved_and_read_back(pretrained: Pretrained, path: Path) -> dict[str, Tensor]:
    weights = pretrained.backbone().state_dict()
    if path.suffix == ".safetensors":
        write_safetensors(weights, pretrained.config, path)
        saved = load_file(path)
    else:
        with marked_file(path, "weights", "zip") as file:
            torch.save(with_input_settings(weights, pretrained.config), file)
        saved = torch.load(path, weights_only=True)
    return saved


def _write_timm(pretrained: Pretrained, folder: Path, _: Path) -> Model:
    import timm

    config, backbone = pretrained.config, pretrained.backbone()
    name, arguments = timm_form(config.override({"model.drop_path": None}))
    registered = timm.get_pretrained_cfg(name)
    weights, layer = backbone.state_dict(), pretrained.classifier
    classes = layer.classes if layer else []
    if layer:
        weights |= _as_timms_head(layer, name, arguments, weights)
    description = {
        "architecture": name,
        "num_classes": len(classes),
        **({"label_names": classes} if classes else {}),
        "num_features": feature_width(backbone, config),
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [config.data.channels, config.data.image_size, config.data.image_size],
            "interpolation": "bilinear",
            "crop_pct": config.data.centre_crop_share,
            "mean": config.normalisation[0],
            "std": config.normalisation[1],
            "num_classes": len(classes),
            "first_conv": getattr(registered, "first_conv", None),
            "classifier": getattr(registered, "classifier", None),
        },
        ENTRY: input_settings(config),
    }
    with marked_file(folder / "config.json", "settings", "json") as file:
        file.write(json.dumps(description, indent=2).encode())
    write_safetensors(weights, config, folder / "model.safetensors")
    model: Model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return model


def _as_timms_head(
    layer: ClassifierLayer, name: str, arguments: dict[str, Any], backbone: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the classifier layer's tensors under the names that the timm model `name` uses.

    A distilled model has two heads and averages them, so both get the layer's weights.
    """
    import timm

    with torch.random.fork_rng(devices=[]):
        model = timm.create_model(name, num_classes=len(layer.classes), **arguments)
    return {
        key: (layer.bias if key.endswith("bias") else layer.weight).reshape(theirs.shape)
        for key, theirs in model.state_dict().items()
        if key not in backbone
    }


def _write_moco(pretrained: Pretrained, path: Path, _: Path) -> Model:
    is_v3 = pretrained.config.moco.method.authors_layout == "v3"
    content = to_authors_v3_layout(pretrained) if is_v3 else to_authors_layout(pretrained)
    with marked_file(path, "weights", "zip") as file:
        torch.save(content | {ENTRY: input_settings(pretrained.config)}, file)
    saved = torch.load(path, weights_only=True)["state_dict"]
    query = with_prefix_removed(saved, "module.base_encoder." if is_v3 else "module.encoder_q.")
    backbone = {name: t for name, t in query.items() if not name.startswith(("fc.", "head."))}
    return _stock_backbone(pretrained.config, backbone)


_WRITERS: dict[str, Callable[[Pretrained, Path, Path], Model]] = {
    "torchvision": _write_torchvision,
    "timm": _write_timm,
    "detectron2": write_detectron2,
    "moco": _write_moco,
    "transformers": write_transformers,
    "state_dict": _write_state_dict,
    "onnx": write_onnx,
}

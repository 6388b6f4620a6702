"""Handing a backbone to other libraries. Each export is read back and checked before it lands."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mocofast.engine.checkpoint.authors_layout import to_authors_layout
from mocofast.engine.checkpoint.authors_v3_layout import to_authors_v3_layout
from mocofast.engine.checkpoint.loading import load_at_size
from mocofast.engine.checkpoint.pretrained import Pretrained, with_prefix_removed
from mocofast.engine.config import Config
from mocofast.engine.export.detectron2 import is_our_settings_file, write_detectron2
from mocofast.engine.export.onnx import write_onnx
from mocofast.engine.models.backbones import feature_width, timm_form
from mocofast.engine.models.vit import TIMM_FORMS
from mocofast.errors import TrainingError, UsageError
from mocofast.outputs import check_output

# A writer takes the weights, the path to write now, and the path that the files will have.
# It returns what computes features from those files alone.
Model = Callable[[Tensor], Tensor]
_TOLERANCE = 1e-4
# Of the `pretrained_cfg` that we write. timm's own have many more.
_TIMM_KEYS = {
    *("input_size", "interpolation", "crop_pct", "mean", "std"),
    *("num_classes", "first_conv", "classifier"),
}


def export(
    format: str, out: Path, checkpoint: str, arch: str | None, image_size: int | None
) -> tuple[list[Path], float]:
    """Returns the files written, and the largest feature error relative to the largest feature."""
    pretrained = load_at_size(checkpoint, arch, image_size)
    _require_supported(pretrained.config, format)
    size = 64 if pretrained.config.model.resnet and format != "onnx" else None
    size = size or pretrained.config.data.image_size
    _check_targets(checkpoint, format, out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with _staging_folder(out.parent) as staging, torch.no_grad():
        exported = _WRITERS[format](pretrained, staging / out.name, out)
        images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        expected = pretrained.backbone()(images)
        error = ((exported(images) - expected).abs().max() / expected.abs().max()).item()
        if not error <= _TOLERANCE:
            raise TrainingError(
                f"The exported features differ by {error:.1e}. Nothing was written."
            )
        written = []
        for file in sorted(path for path in staging.rglob("*") if path.is_file()):
            target = out.parent / file.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            written.append(file.replace(target))
    return written, error


@contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    """Named before it is made, or a signal between the two would leave it behind."""
    folder = parent / f".export-{uuid.uuid4().hex}"
    try:
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _check_targets(checkpoint: str, format: str, out: Path) -> None:
    if format == "timm":
        if out.is_file():
            raise UsageError(f"--out {out} is a file. Name a new folder.")
        _require_ours(out / "config.json", _is_our_timm_config)
        if not (out / "config.json").exists():
            _require_ours(out / "model.safetensors", lambda _: False)
    elif format == "detectron2":
        check_output(out, "Detectron2's weights", [checkpoint])
        _require_ours(out.with_suffix(".yaml"), is_our_settings_file)
    else:
        check_output(out, "an ONNX model" if format == "onnx" else "weights", [checkpoint])
    if out.suffix == ".safetensors" and format == "moco":
        raise UsageError("The authors' layout holds more than tensors. Use --out NAME.pth.tar.")


def _require_ours(file: Path, is_ours: Callable[[Path], bool]) -> None:
    if file.exists() and not is_ours(file):
        raise UsageError(
            f"The export would replace {file}, which it did not write. Use another --out."
        )


def _is_our_timm_config(file: Path) -> bool:
    try:
        return set(json.loads(file.read_bytes())["pretrained_cfg"]) == _TIMM_KEYS
    except (ValueError, KeyError, TypeError):
        return False


def _require_supported(config: Config, format: str) -> None:
    model = config.model
    is_standard = model.stem == "imagenet" and model.width == 1
    is_authors_vit = model.arch in TIMM_FORMS and config.moco.mechanism == "v3"
    supported = {
        "torchvision": is_standard and model.resnet,
        "timm": is_standard,
        "detectron2": model.stem == "imagenet" and model.resnet,
        "moco": (is_standard and model.resnet) or is_authors_vit,
        "onnx": True,
    }
    if not supported[format]:
        others = " or ".join(name for name, fits in supported.items() if fits)
        stem = "" if model.stem == "imagenet" else f" with the {model.stem} stem"
        raise UsageError(
            f"{format} has no {model.arch}{stem}. Use --format {others}, or mocofast.load_backbone."
        )


def _stock_backbone(config: Config, weights: dict[str, Tensor]) -> Model:
    """torchvision's ResNet, or else timm's model."""
    if config.model.resnet:
        model = torchvision.models.get_model(config.model.resnet)
    else:
        import timm

        name, arguments = timm_form(config)
        model = timm.create_model(name, num_classes=0, **arguments)
    model.fc = nn.Identity()
    model.load_state_dict(weights, strict=True)
    backbone: Model = model.eval()
    return backbone


def _write_torchvision(pretrained: Pretrained, path: Path, _: Path) -> Model:
    weights = pretrained.backbone().state_dict()
    if path.suffix == ".safetensors":
        save_file(weights, path)
        saved = load_file(path)
    else:
        torch.save(weights, path)
        saved = torch.load(path, weights_only=True)
    return _stock_backbone(pretrained.config, saved)


def _write_timm(pretrained: Pretrained, folder: Path, _: Path) -> Model:
    import timm

    config, backbone = pretrained.config, pretrained.backbone()
    name, arguments = timm_form(config.override({"model.drop_path": None}))
    registered = timm.get_pretrained_cfg(name)
    description = {
        "architecture": name,
        "num_classes": 0,
        "num_features": feature_width(backbone),
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [3, config.data.image_size, config.data.image_size],
            "interpolation": "bilinear",
            "crop_pct": config.data.centre_crop_share,
            "mean": config.augment.mean,
            "std": config.augment.std,
            "num_classes": 0,
            "first_conv": getattr(registered, "first_conv", None),
            "classifier": getattr(registered, "classifier", None),
        },
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(description, indent=2), encoding="utf-8")
    save_file(backbone.state_dict(), folder / "model.safetensors")
    model: Model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return model


def _write_moco(pretrained: Pretrained, path: Path, _: Path) -> Model:
    is_v3 = pretrained.config.moco.mechanism == "v3"
    torch.save(to_authors_v3_layout(pretrained) if is_v3 else to_authors_layout(pretrained), path)
    saved = torch.load(path, weights_only=True)["state_dict"]
    query = with_prefix_removed(saved, "module.base_encoder." if is_v3 else "module.encoder_q.")
    backbone = {name: t for name, t in query.items() if not name.startswith(("fc.", "head."))}
    return _stock_backbone(pretrained.config, backbone)


_WRITERS: dict[str, Callable[[Pretrained, Path, Path], Model]] = {
    "torchvision": _write_torchvision,
    "timm": _write_timm,
    "detectron2": write_detectron2,
    "moco": _write_moco,
    "onnx": write_onnx,
}

"""Handing a backbone to other libraries. Each export is read back and checked before it lands."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mocofast.engine.checkpoint.authors_layout import to_authors_layout
from mocofast.engine.checkpoint.loading import load_pretrained
from mocofast.engine.checkpoint.pretrained import Pretrained, with_prefix_removed
from mocofast.engine.config import ModelConfig
from mocofast.engine.export.detectron2 import is_our_settings_file, write_detectron2
from mocofast.engine.models.resnet import ARCHITECTURES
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


def export(checkpoint: str, format: str, out: Path) -> tuple[list[Path], float]:
    """Returns the files written, and the largest feature error relative to the largest feature."""
    pretrained = load_pretrained(checkpoint)
    _require_supported(pretrained.config.model, format)
    _check_targets(checkpoint, format, out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as staging, torch.no_grad():
        exported = _WRITERS[format](pretrained, Path(staging, out.name), out)
        images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
        expected = pretrained.encoder().backbone(images)
        error = ((exported(images) - expected).abs().max() / expected.abs().max()).item()
        if not error <= _TOLERANCE:
            raise TrainingError(
                f"The exported features differ by {error:.1e}. Nothing was written."
            )
        written = []
        for file in sorted(path for path in Path(staging).rglob("*") if path.is_file()):
            target = out.parent / file.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            written.append(file.replace(target))
    return written, error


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
        check_output(out, "weights", [checkpoint])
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


def _require_supported(model: ModelConfig, format: str) -> None:
    is_too_wide = ARCHITECTURES[model.arch].width > 1 and format != "detectron2"
    if model.stem != "imagenet" or is_too_wide:
        raise UsageError(
            f"{format} has no {model.arch} with the {model.stem} stem. "
            "Use mocofast.load_backbone for this encoder."
        )


def _torchvision_backbone(arch: str, weights: dict[str, Tensor]) -> Model:
    model = torchvision.models.get_model(arch)
    model.fc = nn.Identity()
    model.load_state_dict(weights, strict=True)
    backbone: Model = model.eval()
    return backbone


def _write_torchvision(pretrained: Pretrained, path: Path, _: Path) -> Model:
    weights = pretrained.encoder().backbone.state_dict()
    if path.suffix == ".safetensors":
        save_file(weights, path)
        saved = load_file(path)
    else:
        torch.save(weights, path)
        saved = torch.load(path, weights_only=True)
    return _torchvision_backbone(pretrained.config.model.arch, saved)


def _write_timm(pretrained: Pretrained, folder: Path, _: Path) -> Model:
    try:
        import timm
    except ImportError as error:
        raise UsageError("This export checks itself with timm. Install mocofast[timm].") from error
    config, backbone = pretrained.config, pretrained.encoder().backbone
    description = {
        "architecture": config.model.arch,
        "num_classes": 0,
        "num_features": backbone.num_features,
        "pretrained_cfg": {
            "input_size": [3, config.data.image_size, config.data.image_size],
            "interpolation": "bilinear",
            "crop_pct": config.data.centre_crop_share,
            "mean": config.augment.mean,
            "std": config.augment.std,
            "num_classes": 0,
            "first_conv": "conv1",
            "classifier": "fc",
        },
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(description, indent=2), encoding="utf-8")
    save_file(backbone.state_dict(), folder / "model.safetensors")
    model: Model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return model


def _write_moco(pretrained: Pretrained, path: Path, _: Path) -> Model:
    torch.save(to_authors_layout(pretrained), path)
    saved = torch.load(path, weights_only=True)["state_dict"]
    query = with_prefix_removed(saved, "module.encoder_q.")
    backbone = {name: tensor for name, tensor in query.items() if not name.startswith("fc.")}
    return _torchvision_backbone(pretrained.config.model.arch, backbone)


_WRITERS: dict[str, Callable[[Pretrained, Path, Path], Model]] = {
    "torchvision": _write_torchvision,
    "timm": _write_timm,
    "detectron2": write_detectron2,
    "moco": _write_moco,
}

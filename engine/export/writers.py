"""Handing a backbone to other libraries. Each export is read back and checked before it lands."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

from mocofast.engine.checkpoint.pretrained import Pretrained, load_pretrained, with_prefix_removed
from mocofast.engine.export.detectron2 import write_detectron2
from mocofast.engine.models.resnet import ARCHITECTURES
from mocofast.errors import TrainingError, UsageError

# A writer stores the files, and returns what computes features from those files alone.
Model = Callable[[Tensor], Tensor]
_TOLERANCE = 1e-4


def export(checkpoint: str, format: str, out: Path) -> tuple[list[Path], float]:
    """Returns the files written, and the largest feature error relative to the largest feature."""
    pretrained = load_pretrained(checkpoint)
    model = pretrained.config.model
    if model.stem != "imagenet" or (ARCHITECTURES[model.arch].width > 1 and format != "detectron2"):
        raise UsageError(
            f"{format} has no {model.arch} with the {model.stem} stem. "
            "Use mocofast.load_backbone for this encoder."
        )
    if out.resolve() == Path(checkpoint).resolve() or (
        out.exists() and out.is_dir() != (format == "timm")
    ):
        raise UsageError(
            f"--out {out} is in use. Name a new {'folder' if format == 'timm' else 'file'}."
        )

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


def _torchvision_backbone(arch: str, weights: dict[str, Tensor]) -> Model:
    model = torchvision.models.get_model(arch)
    model.fc = nn.Identity()
    model.load_state_dict(weights, strict=True)
    backbone: Model = model.eval()
    return backbone


def _write_torchvision(pretrained: Pretrained, path: Path, _: Path) -> Model:
    torch.save(pretrained.encoder().backbone.state_dict(), path)
    return _torchvision_backbone(pretrained.config.model.arch, torch.load(path, weights_only=True))


def _write_timm(pretrained: Pretrained, folder: Path, _: Path) -> Model:
    try:
        import timm
        from safetensors.torch import save_file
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
    config, tensors = pretrained.config, pretrained.tensors
    ours, theirs = ("head.", "fc.") if config.model.head == "mlp" else ("head.0.", "fc.")
    state = {}
    for role in ("query", "key"):
        if pretrained.weights(role):
            for name, tensor in pretrained.encoder(role).state_dict().items():
                name = name.replace(ours, theirs).removeprefix("backbone.")
                state[f"module.encoder_{role[0]}.{name}"] = tensor
    if "queue" in tensors:
        # Their queue cannot wrap inside a batch, so it is turned to start at its oldest key.
        queue = tensors["queue"].roll(-int(tensors["queue_oldest"]), 0)
        state["module.queue"] = queue.float().T.contiguous()
        state["module.queue_ptr"] = torch.zeros(1, dtype=torch.int64)
    content = {"epoch": pretrained.epochs_done, "arch": config.model.arch, "state_dict": state}
    if pretrained.weights("velocity"):
        content["optimizer"] = _authors_optimizer(pretrained)
    torch.save(content, path)

    saved = with_prefix_removed(
        torch.load(path, weights_only=True)["state_dict"], "module.encoder_q."
    )
    weights = {name: tensor for name, tensor in saved.items() if not name.startswith("fc.")}
    return _torchvision_backbone(config.model.arch, weights)


def _authors_optimizer(pretrained: Pretrained) -> dict[str, object]:
    """Their SGD lists the query encoder's parameters, then the key encoder's."""
    optim, velocity = pretrained.config.optim, pretrained.weights("velocity")
    query, unused = dict(pretrained.encoder().named_parameters()), pretrained.encoder().parameters()
    optimizer = torch.optim.SGD(
        [*query.values(), *unused], optim.lr, optim.momentum, weight_decay=optim.weight_decay
    )
    for name, parameter in query.items():
        optimizer.state[parameter]["momentum_buffer"] = velocity[name]
    return optimizer.state_dict()


_WRITERS: dict[str, Callable[[Pretrained, Path, Path], Model]] = {
    "torchvision": _write_torchvision,
    "timm": _write_timm,
    "detectron2": write_detectron2,
    "moco": _write_moco,
}

"""`model.arch` in timm's terms: `timm/NAME`, `timm/NAME.TAG` or `timm/NAME(KEY=VALUE, ...)`."""

import ast
from dataclasses import dataclass, field
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.engine.models.vit import TIMM_FORMS

# `create_model`'s own: they would read files or download, and an arch may come from a stranger.
LOADER_ARGUMENTS = {
    *("model_name", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "pretrained_strict"),
    *("pretrained_model_args", "checkpoint_path", "cache_dir", "device", "dtype", "num_classes"),
}


@dataclass(frozen=True)
class TimmName:
    """Two are equal if they build the same network."""

    name: str
    arguments: dict[str, Any]
    tag: str = field(default="", compare=False)  # Names a set of weights, such as `a1_in1k`.

    @classmethod
    def of(cls, arch: str) -> "TimmName":
        if arch in TIMM_FORMS:
            return cls(*TIMM_FORMS[arch])
        if arch.startswith(("import:", "python:", "transformers/")):  # Equal only to itself.
            return cls(arch, {})
        tagged, arguments = name_and_arguments(arch, "timm/")
        name, _, tag = tagged.partition(".")
        if refused := arguments.keys() & LOADER_ARGUMENTS:
            raise UsageError(f"{arch} sets {min(refused)}, which is no part of a backbone.")
        is_pooled = arguments.get("global_pool") != "" and not arguments.get("features_only")
        if arguments.get("in_chans", 3) != 3:
            raise UsageError(
                f"{arch} sets in_chans. Leave that out: data.channels gives the number."
            )
        if not is_pooled:
            raise UsageError(f"{arch} does not turn an image into one vector of features.")
        return cls(name, arguments, tag)

    def __str__(self) -> str:
        listed = ", ".join(f"{key}={value!r}" for key, value in sorted(self.arguments.items()))
        return f"timm/{self.name}{self.tag and '.'}{self.tag}{listed and f'({listed})'}"


def names_the_network(asked: str, arch: str) -> bool:
    """A name from timm or transformers may leave out the arguments that the weights bring."""
    if asked.startswith("transformers/"):
        (name, given), (other, stored) = name_and_arguments(asked), name_and_arguments(arch)
        return name == other and stored | given == stored
    short, whole = TimmName.of(asked), TimmName.of(arch)
    if not asked.startswith("timm/"):
        return short == whole
    return TimmName(short.name, whole.arguments | short.arguments) == whole


def name_and_arguments(arch: str, prefix: str = "") -> tuple[str, dict[str, Any]]:
    """Split `NAME(KEY=VALUE, ...)`, after the prefix. The brackets are optional."""
    name, bracket, listed = arch.removeprefix(prefix).partition("(")
    return name, _parse_arguments(arch, bracket + listed) if bracket else {}


def _parse_arguments(arch: str, brackets: str) -> dict[str, Any]:
    mistake = UsageError(f"Cannot read {arch}. Write it as timm/NAME(depth=6, global_pool='avg').")
    try:
        match ast.parse(f"f{brackets}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                values = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                # As JSON has them, so that a folder's and a user's compare equal.
                return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}
    except (SyntaxError, ValueError, TypeError) as error:
        raise mistake from error
    raise mistake

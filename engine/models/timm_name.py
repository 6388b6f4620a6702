"""Parsing a timm `model.arch`: `timm/NAME`, `timm/NAME.TAG` or `timm/NAME(KEY=VALUE, ...)`."""

import ast
from dataclasses import dataclass, field
from typing import Any

from mocofast.base.errors import UsageError
from mocofast.engine.models.vit import TIMM_FORMS

# These arguments belong to `timm.create_model` itself, and are refused in a `model.arch`: they
# could read files or download, and the name may come from an untrusted source.
LOADER_ARGUMENTS = {
    *("model_name", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "pretrained_strict"),
    *("pretrained_model_args", "checkpoint_path", "cache_dir", "device", "dtype", "num_classes"),
}


@dataclass(frozen=True)
class TimmName:
    """A `model.arch`, parsed into timm's model name, its arguments and a tag of weights.

    Two names are equal if they build the same network, whatever their tags.
    """

    name: str
    arguments: dict[str, Any]
    tag: str = field(default="", compare=False)  # Names a set of weights, such as `a1_in1k`.

    @classmethod
    def of(cls, arch: str) -> "TimmName":
        if arch in TIMM_FORMS:
            return cls(*TIMM_FORMS[arch])
        # These names are not timm's, so each is kept whole and equals only itself.
        if arch.startswith(("import:", "python:", "transformers/")):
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
    """Return whether the name that the user `asked` for means the network `arch` of some weights.

    A name from timm or transformers may leave out arguments that `arch` has.
    """
    if asked.startswith("transformers/"):
        (name, given), (other, stored) = name_and_arguments(asked), name_and_arguments(arch)
        return name == other and stored | given == stored
    short, whole = TimmName.of(asked), TimmName.of(arch)
    if not asked.startswith("timm/"):
        return short == whole
    return TimmName(short.name, whole.arguments | short.arguments) == whole


def name_and_arguments(arch: str, prefix: str = "") -> tuple[str, dict[str, Any]]:
    """Split `NAME(KEY=VALUE, ...)` into the name, without `prefix`, and a dict of the arguments.

    The brackets are optional.
    """
    name, bracket, listed = arch.removeprefix(prefix).partition("(")
    return name, _parse_arguments(arch, bracket + listed) if bracket else {}


def _parse_arguments(arch: str, brackets: str) -> dict[str, Any]:
    mistake = UsageError(f"Cannot read {arch}. Write it as timm/NAME(depth=6, global_pool='avg').")
    try:
        match ast.parse(f"f{brackets}", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                values = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                # Tuples become lists, as in JSON, so that the user's arguments compare equal to
                # those from a model's folder.
                return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}
    except (SyntaxError, ValueError, TypeError) as error:
        raise mistake from error
    raise mistake

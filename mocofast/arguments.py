"""Parsing a command's arguments, and from them a config."""

from collections.abc import Sequence
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace

from mocofast.base.config_files import read_checked_yaml
from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig, Ranges
from mocofast.engine.config import OPTIONS, PRESETS, Config, Origin, flatten
from mocofast.help_text import format_help

_DATASETS = ("--data.path", "--data", "--train", "--val", "--monitor.train", "--monitor.val")

# Messages that several commands share name these keys as `eval` spells them.
_OTHER_SPELLINGS = {"data.label_column": ["--label_column"], "model.arch": ["--arch"]}


class Parser(ArgumentParser):
    def __init__(self, command: str, description: str = "") -> None:
        super().__init__(prog=f"mocofast {command}", description=description, allow_abbrev=False)

    def format_help(self, formatter: object = None) -> str:
        return format_help(self)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause = message.strip().splitlines()[:4]
        has_config_keys = "--optim.lr" in self._option_string_actions
        suggestion = _suggest_key(message) if has_config_keys else ""
        raise UsageError(*cause, f"{suggestion}See `{self.prog} --help`.")

    def parse_args(self, args: Sequence[str], **options: Any) -> Namespace:  # type: ignore[override]
        _refuse_second_dataset(args)
        return super().parse_args(args, **options)

    def add_config_keys(self, out: str | None) -> None:
        """`out` is the help text of `--out`."""
        self.add_argument("--out", type=str, default="", help=out or "ignored")
        for key, spec in OPTIONS.items():
            names = [f"--{key}", *_OTHER_SPELLINGS.get(key, ())]
            self.add_argument(
                *names, type=spec.type, default=spec.default, help=spec.metadata["help"]
            )

    def add_value_range(self, help: str) -> None:
        """Also under the config key's name, which messages give for every command."""
        names = "--value_range", "--data.value_range"
        self.add_argument(*names, type=Ranges | None, help=f"as data.value_range; {help}")

    def add_max_unusable(self) -> None:
        names, limit = ("--max_unusable", "--data.max_unusable"), DataConfig().max_unusable
        self.add_argument(*names, type=float, default=limit, help="fail past this share of files")

    def add_dataset_keys(self) -> None:
        for name in ("label_column", "root", "cache_gb"):
            spec = OPTIONS[f"data.{name}"]
            options = {"type": spec.type, "default": spec.default, "help": spec.metadata["help"]}
            self.add_argument(f"--{name}", f"--data.{name}", **options)

    def add_pretrain_options(self, out: str | None = None, preset: str | None = "v2") -> None:
        """With no default `preset`, the command takes the fastest one for the device."""
        help = "the recipe to start from" + ("" if preset else "; by default fast, or fast-cpu")
        self.add_argument("--preset", choices=PRESETS, default=preset, help=help)
        self.add_argument("--config", action="append", help="a YAML file of keys; may be repeated")
        self.add_config_keys(out)

    def parse_config(self, argv: Sequence[str], arguments: Namespace) -> Config:
        """Flags win over config files, and those over the preset, in whatever order they stand."""
        flags = flatten(self.parse_args(list(argv), defaults=False).as_dict())
        values: dict[str, Any] = {}
        files = arguments.config or []
        for file in files:
            values |= read_config_file(Path(file))
        # A run's own file has both, and its epochs are those that the minutes came to.
        if "train.epochs" in values | flags:
            values.pop("train.minutes", None)
        if flags.get("train.minutes"):
            values.pop("train.epochs", None)
        values |= {key: value for key, value in flags.items() if key in ("out", *OPTIONS)}
        return (
            Origin(preset=flags.get("preset", ""), has_file=bool(files)).config().override(values)
        )


def _refuse_second_dataset(words: Sequence[str]) -> None:
    """Of any other flag, the last one wins. Here the user would think that both were read."""
    given = [*pairwise(words), *(word.split("=", 1) for word in words if "=" in word)]
    for flag in _DATASETS:
        if len(paths := {value for name, value in given if name == flag}) > 1:
            raise UsageError(
                f"{flag} is given {len(paths)} datasets, and takes one. To use them together, give "
                "a list of all their images, or a folder that holds or links to each."
            )


def _suggest_key(message: str) -> str:
    """If the parser's message has something like a config key, misspelt or bare, name the key."""
    for word in message.split():
        name = word.split("=")[0].strip("-:'\"")
        bare = [key for key in OPTIONS if key.endswith(f".{name.replace('-', '_')}")]
        if bare and word.lstrip("'\"").startswith("--"):
            return f"Did you mean {' or '.join(f'--{key}' for key in bare)}? "
        if "." in name and name not in OPTIONS:
            close = get_close_matches(name, OPTIONS, n=1, cutoff=0.75)
            return f"Did you mean {close[0]}? " if close else ""
    return ""


def read_config_file(path: Path) -> dict[str, Any]:
    parser = Parser("pretrain")
    parser.add_config_keys(None)
    try:
        text = read_checked_yaml(path)
        if yaml.safe_load(text) is None:  # Every line is blank or commented out.
            return {}
        values = flatten(parser.parse_string(text, defaults=False).as_dict())
        if unknown := values.keys() - {"out", *OPTIONS}:
            raise UsageError(f"{min(unknown)} must hold keys, not a value.")
        return values
    except yaml.MarkedYAMLError as error:  # Its text quotes the line, which may hold a secret.
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"Cannot use the config file {path}: {error.problem}{line}.") from None
    except (OSError, UnicodeDecodeError, yaml.YAMLError, UsageError) as error:
        first, *rest = str(error).splitlines()
        raise UsageError(f"Cannot use the config file {path}: {first}", *rest) from error

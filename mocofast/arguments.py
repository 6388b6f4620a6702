"""Parsing a command's arguments, and building a run's config from flags and config files."""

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

# Messages that several commands share use `eval`'s flags for these keys, so those work here too.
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
        """Add `--out` and a flag for every config key.

        `out` is the help text of `--out`, or None if the command ignores that flag.
        """
        self.add_argument("--out", type=str, default="", help=out or "ignored")
        for key, spec in OPTIONS.items():
            names = [f"--{key}", *_OTHER_SPELLINGS.get(key, ())]
            self.add_argument(
                *names, type=spec.type, default=spec.default, help=spec.metadata["help"]
            )

    def add_value_range(self, help: str) -> None:
        """Add the flag `--value_range`, whose help text ends with `help`.

        It is also accepted as `--data.value_range`, since messages name that key in every command.
        """
        names = "--value_range", "--data.value_range"
        self.add_argument(
            *names,
            type=Ranges | None,
            help="the stored values that become black and white in images of more than 8 bits: "
            f"`[low, high]`, or one such pair for each channel; {help}",
        )

    def add_max_unusable(self) -> None:
        names, limit = ("--max_unusable", "--data.max_unusable"), DataConfig().max_unusable
        self.add_argument(
            *names,
            type=float,
            default=limit,
            help="stop once more than this fraction of the files has proved unusable",
        )

    def add_dataset_keys(self) -> None:
        for name in ("label_column", "root", "cache_gb"):
            spec = OPTIONS[f"data.{name}"]
            options = {"type": spec.type, "default": spec.default, "help": spec.metadata["help"]}
            self.add_argument(f"--{name}", f"--data.{name}", **options)

    def add_pretrain_options(self, out: str | None = None, preset: str | None = "v2") -> None:
        """Add `--preset`, `--config`, `--out` and a flag for every config key.

        `out` is the help text of `--out`. `preset` is the default preset, or None for a command
        that itself chooses the fastest one for the device.
        """
        help = "the recipe to start from" + ("" if preset else "; by default fast, or fast-cpu")
        self.add_argument("--preset", choices=PRESETS, default=preset, help=help)
        self.add_argument(
            "--config", action="append", help="a YAML file of config keys. The flag may be repeated"
        )
        self.add_config_keys(out)

    def parse_config(self, argv: Sequence[str], arguments: Namespace) -> Config:
        """Return the config that the command line describes.

        Flags win over config files, and those win over the preset, in whatever order they are
        given.
        """
        flags = flatten(self.parse_args(list(argv), defaults=False).as_dict())
        values: dict[str, Any] = {}
        files = arguments.config or []
        for file in files:
            values |= read_config_file(Path(file))
        # A run's own config.yaml may have both `train.minutes` and the `train.epochs` that were
        # computed from it, so the epochs win. Only minutes that are given as a flag replace them.
        if "train.epochs" in values | flags:
            values.pop("train.minutes", None)
        if flags.get("train.minutes"):
            values.pop("train.epochs", None)
        values |= {key: value for key, value in flags.items() if key in ("out", *OPTIONS)}
        return (
            Origin(preset=flags.get("preset", ""), has_file=bool(files)).config().override(values)
        )


def _refuse_second_dataset(words: Sequence[str]) -> None:
    """Raise `UsageError` if a dataset flag is given more than once, with different paths.

    With any other repeated flag the last value wins, but here the user would think that both
    datasets were read.
    """
    given = [*pairwise(words), *(word.split("=", 1) for word in words if "=" in word)]
    for flag in _DATASETS:
        if len(paths := {value for name, value in given if name == flag}) > 1:
            raise UsageError(
                f"{flag} is given {len(paths)} datasets, and takes one. To use them together, give "
                "a list of all their images, or a folder that holds or links to each."
            )


def _suggest_key(message: str) -> str:
    """Return a "Did you mean" hint for the parser's error `message`, or "" if there is none.

    The hint names the config key that the message has in a misspelt form or without its section.
    """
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
    except yaml.MarkedYAMLError as error:
        # The error's full text is not shown, since it quotes the line, which may hold a secret.
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"Cannot use the config file {path}: {error.problem}{line}.") from None
    except (OSError, UnicodeDecodeError, yaml.YAMLError, UsageError) as error:
        first, *rest = str(error).splitlines()
        raise UsageError(f"Cannot use the config file {path}: {first}", *rest) from error

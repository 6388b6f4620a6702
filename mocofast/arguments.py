"""Parsing a command's arguments, and from them a config."""

from collections.abc import Sequence
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace

from mocofast.data.config import ValueRange
from mocofast.engine.config import OPTIONS, PRESETS, Config, flatten
from mocofast.errors import UsageError


class Parser(ArgumentParser):
    def __init__(self, command: str, description: str = "") -> None:
        super().__init__(prog=f"mocofast {command}", description=description, allow_abbrev=False)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause = "\n".join(message.strip().splitlines()[:4])
        raise UsageError(f"{cause}\n{_suggest_key(message)}See `{self.prog} --help`.")

    def add_config_keys(self, out: str | None) -> None:
        """`out` is the help text of `--out`."""
        self.add_argument("--out", type=str, default="", help=out or "ignored")
        for key, spec in OPTIONS.items():
            self.add_argument(
                f"--{key}", type=spec.type, default=spec.default, help=spec.metadata["help"]
            )

    def add_value_range(self, help: str) -> None:
        """Also under the config key's name, which messages give for every command."""
        names = "--value_range", "--data.value_range"
        self.add_argument(*names, type=ValueRange | None, help=f"as data.value_range; {help}")

    def add_pretrain_options(self, out: str | None = None) -> None:
        self.add_argument(
            "--preset", choices=PRESETS, default="v2", help="the recipe to start from"
        )
        self.add_argument("--config", action="append", help="a YAML file of keys; may be repeated")
        self.add_config_keys(out)

    def parse_config(self, argv: Sequence[str], arguments: Namespace) -> Config:
        """Flags win over config files, and those over the preset, in whatever order they stand."""
        values = flatten(asdict(Config.preset(arguments.preset)))
        for file in arguments.config or []:
            values |= read_config_file(Path(file))
        flags = flatten(self.parse_args(list(argv), defaults=False).as_dict())
        values |= {key: value for key, value in flags.items() if key in values}
        return Config().override(values)


def _suggest_key(message: str) -> str:
    """If the parser's message has something like a misspelt config key, name the right one."""
    words = [word.split("=")[0].strip("-:'\"") for word in message.split()]
    unknown = [word for word in words if "." in word and word not in OPTIONS]
    close = get_close_matches(unknown[0], OPTIONS, n=1, cutoff=0.75) if unknown else []
    return f"Did you mean {close[0]}? " if close else ""


def read_config_file(path: Path) -> dict[str, Any]:
    parser = Parser("pretrain")
    parser.add_config_keys(None)
    try:
        text = path.read_text(encoding="utf-8-sig")
        if yaml.safe_load(text) is None:  # Every line is blank or commented out.
            return {}
        values = flatten(parser.parse_string(text, defaults=False).as_dict())
        if unknown := values.keys() - {"out", *OPTIONS}:
            raise UsageError(f"{min(unknown)} must hold keys, not a value.")
        return values
    except (OSError, UnicodeDecodeError, yaml.YAMLError, UsageError) as error:
        raise UsageError(f"Cannot use the config file {path}: {error}") from error

"""Formatting a command's `--help`, with its options grouped in sections, within 80 columns."""

import textwrap
from argparse import SUPPRESS, Action, ArgumentParser
from typing import Literal, get_args, get_origin

_WIDTH, _NAME_WIDTH = 80, 28
# Most users need these flags, so they are listed first, ahead of the config's sections.
_FIRST = (
    *("--preset", "--data.path", "--out", "--model.teacher", "--model.init", "--model.arch"),
    *("--train.minutes", "--train.epochs", "--train.batch_size", "--dry_run"),
)


def format_help(parser: ArgumentParser) -> str:
    actions = [action for action in parser._actions if action.help != SUPPRESS]
    has_config_keys = any("--preset" in action.option_strings for action in actions)
    sections: dict[str, list[Action]] = {"Arguments": [], "Most often needed": [], "Options": []}
    for action in actions:
        sections.setdefault(_section(action, has_config_keys), []).append(action)
    sections["Most often needed"].sort(key=lambda action: _FIRST.index(action.option_strings[0]))

    required = [
        _usage(action) for action in actions if action.required or not action.option_strings
    ]
    usage = " ".join(["usage:", parser.prog, *required, "[options]"])
    parts = [_wrap(usage, indent=7), _wrap(parser.description or "", indent=0)]
    if has_config_keys:
        parts.append("The defaults below are those of the preset v2. Other presets change them.")
    for title, members in sections.items():
        if members:
            parts.append("\n".join([f"{title}:", *map(_entry, members)]))
    return "\n\n".join(parts) + "\n"


def _section(action: Action, has_config_keys: bool) -> str:
    if not action.option_strings:
        return "Arguments"
    name = action.option_strings[0]
    if has_config_keys and name in _FIRST:
        return "Most often needed"
    return (
        f"Keys of `{name[2:].partition('.')[0]}`" if has_config_keys and "." in name else "Options"
    )


def _usage(action: Action) -> str:
    if action.option_strings:
        return f"{action.option_strings[0]} {action.dest.upper()}"
    return f"[{action.dest}]" if action.nargs == "?" else action.dest


def _entry(action: Action) -> str:
    name = f"  {', '.join(action.option_strings) or action.dest}"
    lines = [action.help or ""]
    if choices := action.choices or _literals(getattr(action, "_typehint", None)):
        lines.append(f"choices: {', '.join(map(str, choices))}")
    if action.default not in (None, "", SUPPRESS) and action.nargs != 0:
        shown = list(action.default) if isinstance(action.default, tuple) else action.default
        lines.append(f"default: {str(shown).replace('True', 'true').replace('False', 'false')}")
    text = "\n".join(_wrap(" " * _NAME_WIDTH + line, _NAME_WIDTH) for line in lines if line)
    return name + (text[len(name) :] if len(name) < _NAME_WIDTH - 1 else f"\n{text}")


def _literals(hint: object) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [name for inner in get_args(hint) for name in _literals(inner)]


def _wrap(text: str, indent: int) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)

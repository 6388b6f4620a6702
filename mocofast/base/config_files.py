"""Reading a YAML config file, and refusing input that a YAML loader would misread or choke on."""

from pathlib import Path

import yaml

from mocofast.base.errors import UsageError

_MOST_BYTES, _MOST_LEVELS, _MOST_ALIASES = 1 << 16, 8, 8


def read_checked_yaml(path: Path) -> str:
    """Return the text of a YAML file, after checking that it can be loaded safely.

    Raise `UsageError` if it is too long, nests too deeply, has too many aliases or repeats a key.
    """
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_MOST_BYTES + 1)
    if len(text) > _MOST_BYTES:
        raise UsageError(f"it is longer than {_MOST_BYTES:,} characters.")
    levels = aliases = 0
    for event in yaml.parse(text):  # Unlike loading, parsing into events does not recurse.
        levels += isinstance(event, yaml.CollectionStartEvent)
        levels -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if levels > _MOST_LEVELS or aliases > _MOST_ALIASES:
            raise UsageError(f"it has over {_MOST_LEVELS} levels, or {_MOST_ALIASES} aliases.")
    _refuse_repeated_keys(yaml.compose(text), "", set())
    return text


def _refuse_repeated_keys(node: yaml.Node | None, prefix: str, seen: set[str]) -> None:
    """Raise `UsageError` if a YAML mapping gives the same key twice.

    A YAML loader would keep the last value and silently drop the others. The dotted key `a.b`
    counts as the same key as `b` nested under `a`.
    """
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        name = f"{prefix}{key.value}"
        if name in seen:
            raise UsageError(f"line {key.start_mark.line + 1} gives `{name}` a second time.")
        seen.add(name)
        if not prefix:  # Config keys have at most two levels: a section and a name.
            _refuse_repeated_keys(value, f"{name}.", seen)

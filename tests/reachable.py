"""The texts that a function can come to use, found by following names through the source."""

import ast
from functools import cache
from typing import NamedTuple

from tests.support import CHECKOUT


class Text(NamedTuple):
    place: str  # Such as `data.pack:Pack.run`.
    words: str  # With `{}` for each value of an f-string.


@cache
def _module(name):
    """Return its definitions and its imports, each by name, or None if it is not ours."""
    path = CHECKOUT.joinpath(*name.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if not (name.startswith("mocofast") and file.exists()):
        return None
    tree, definitions = ast.parse(file.read_text()), {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            definitions |= {each.id: node for each in names if isinstance(each.ctx, ast.Store)}
    imports = {
        alias.asname or alias.name: (node.module, alias.name)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    return definitions, imports


def _executed(node):
    """Yield the nodes below this one, but for annotations, docstrings and a class's methods."""
    yield node
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "option":
        return  # A config key's help is no message.
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            is_method = isinstance(node, ast.ClassDef) and isinstance(child, ast.FunctionDef)
            is_skipped = is_docstring or is_method or field in ("annotation", "returns")
            if isinstance(child, ast.AST) and not is_skipped:
                yield from _executed(child)


@cache
def _nodes(definition):
    return list(_executed(definition))


def _words(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(_words(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def reachable_texts(module, function, never=()):
    """A method counts once its class is named and its name is used as an attribute anywhere.

    So the result has too much rather than too little. The places in `never` are not followed.
    """
    texts, seen, attributes, methods, todo = set(), set(), set(), [], []

    def follow(module, name):
        if found := _module(module):
            definitions, imports = found
            if name in definitions:
                todo.append((module, name, definitions[name]))
            elif name in imports:
                follow(*imports[name])

    follow(module, function)
    while todo:
        module, name, definition = todo.pop()
        place = f"{module.removeprefix('mocofast.')}:{name}"
        if place not in seen and place not in never:
            seen.add(place)
            nodes, imports = _nodes(definition), _module(module)[1]
            parts = {
                id(p) for node in nodes if isinstance(node, ast.JoinedStr) for p in node.values
            }
            texts |= {Text(place, _words(n)) for n in nodes if _words(n) and id(n) not in parts}
            for node in nodes:
                if isinstance(node, ast.Name):
                    follow(module, node.id)
                elif isinstance(node, ast.Attribute):
                    attributes.add(node.attr)
                    if imported := imports.get(getattr(node.value, "id", None)):
                        follow(".".join(imported), node.attr)
            if isinstance(definition, ast.ClassDef):
                own = (each for each in definition.body if isinstance(each, ast.FunctionDef))
                methods += [(module, f"{name}.{each.name}", each) for each in own]
        if not todo:
            todo = [m for m in methods if m[2].name in attributes or m[2].name.startswith("__")]
            methods = [each for each in methods if each not in todo]
    return texts

"""Written values: what is a block and what is plain data, and how two trees merge."""

from __future__ import annotations

from dlk.config.faults import Faults, error, quote
from dlk.config.node import Node, Steps
from dlk.config.paths import dotted

_NOT_IN_DATA = {
    "_search": "Search it from the config block's own _search, with a dotted key.",
    "_exclude": "Put it beside the _search.",
    "_base": "Only a module block can inherit from a preset.",
    "_focus": "Put it at the top of the file, beside root.",
}


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ("." in name or ":" in name)


def names_a_class(node: Node) -> bool:
    """Whether a node is an object with a `_name` or a `_base`, or a list that holds one."""
    items = node.value if isinstance(node.value, list) else [node]
    return any(item.child("_name") or item.child("_base") for item in items)


def names_an_import(node: Node) -> bool:
    """Whether any `_name` in a node, however deep, is an import path."""
    if (name := node.child("_name")) and is_import_path(name.value):
        return True
    inner = node.value.values() if node.is_object else node.value
    return isinstance(node.value, dict | list) and any(map(names_an_import, inner))


def resolve_data(node: Node, in_list: bool = False) -> Node:
    """Check that `node` is plain data, and set its `_link` entries aside as directives."""
    if isinstance(node.value, list):
        for item in node.value:
            resolve_data(item, in_list=True)
    if not node.is_object:
        return node
    faults = Faults()
    entries: dict[str, Node] = {}
    directives = node.directives
    for key, child in node.value.items():
        with faults.gather():
            if key in _NOT_IN_DATA:
                raise error(f"{key} cannot sit inside config data.", child.place, _NOT_IN_DATA[key])
            if key != "_link":
                entries[key] = resolve_data(child, in_list)
            elif in_list:
                hint = "Write it outside the list, with the index in its paths: layers.0.size."
                raise error("_link cannot sit inside a list.", child.place, hint)
            else:
                directives = ((key, child),)
    faults.raise_any()
    return Node(entries, node.place, directives)


def merge(old: Node, new: Node, path: Steps) -> Node:
    """Merge `new` over the inherited `old`."""
    if not old.is_object:
        return new
    if not new.is_object:
        message = (
            f"{quote(dotted(path))} inherits an object, which {quote(new.plain)} cannot replace."
        )
        raise error(message, new.place, f"Set the keys inside it; it comes from {old.place}.")
    old_name, new_name = old.child("_name"), new.child("_name")
    if old_name and new_name and old_name.plain != new_name.plain:
        return new
    entries = dict(old.value)
    for key, child in new.value.items():
        entries[key] = merge(entries[key], child, (*path, key)) if key in entries else child
    return Node(entries, new.place, new.directives + old.directives)


def check_name(name: Node) -> Node:
    if not isinstance(name.value, str):
        raise error(f"_name must be text, not {quote(name.plain)}.", name.place)
    return name

"""What a written value looks like: a block, a list of blocks, or the user's own code."""

from __future__ import annotations

from dlk.config.node import Node


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ("." in name or ":" in name)


def names_a_class(node: Node) -> bool:
    """Whether it is an object with a `_name` or a `_base`, or a list that holds one."""
    items = node.value if isinstance(node.value, list) else [node]
    return any(item.child("_name") or item.child("_base") for item in items)


def names_an_import(node: Node) -> bool:
    """Whether any `_name` in it, however deep, is an import path."""
    if (name := node.child("_name")) and is_import_path(name.value):
        return True
    inner = node.value.values() if node.is_object else node.value
    return isinstance(node.value, dict | list) and any(map(names_an_import, inner))

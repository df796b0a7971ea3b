"""The top of a config file: what sits beside `root`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from dlk.config.faults import Faults, error, quote
from dlk.config.node import REQUIRED, Node, Steps
from dlk.config.overrides import COMMAND_LINE
from dlk.config.paths import MODULE_KINDS, kind_of, split
from dlk.errors import Place, did_you_mean

SECTIONS = ("_sampler", "_pruner", "_launcher")
STAGE_SECTIONS = ("_sampler", "_pruner", "_race", "_require", "_focus")
EXPANDED_KEYS = ("root", "_search", "_exclude", "_link")
PROTOCOL_KEYS = ("_pool", "_compare", "_race", "_require", "_variants", "_stages")
TOP_KEYS = (*EXPANDED_KEYS, "_focus", "_plugins", *SECTIONS, *PROTOCOL_KEYS, "_run")


class Plugin(NamedTuple):
    """`target` is the absolute path of a .py file, or a module's name."""

    target: str
    place: Place


class Section:
    """A top-level `{_name, config}`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.name: str = node.plain["_name"]
        self.config: dict[str, Any] = node.plain.get("config", {})

    def place(self, key: str | None = None) -> Place:
        """Where the parameter `key`, or else the section's name, was written."""
        found = None if key is None else self._node.find(("config", key))
        return (found or self._node.value["_name"]).place


def check_top_level(document: Node, faults: Faults) -> None:
    if "root" not in document.value:
        nearest = [key for key in document.value if did_you_mean(key, ["root"])]
        place = document.value[nearest[0]].place if nearest else document.place
        found = f"; it starts with {quote(next(iter(document.value)))}" if document.value else ""
        raise error(f'this config has no "root"{found}.', place, "Write {root: {...}}.")
    for key, node in document.value.items():
        if key not in TOP_KEYS:
            is_block = kind_of(key) in MODULE_KINDS or key in ("config", "_name", "_base")
            hint = "Move it inside root." if is_block else did_you_mean(key, TOP_KEYS)
            hint = hint or f"The top level takes: {', '.join(TOP_KEYS[:-1])}."
            faults.add(error(f"{quote(key)} cannot sit beside root.", node.place, hint))


def is_top_level(key: str) -> bool:
    return key.partition(".")[0] in (*SECTIONS, *PROTOCOL_KEYS, "_focus", "_plugins")


def is_stage_section(key: str) -> bool:
    return key.partition(".")[0] in STAGE_SECTIONS


def override_top_level(document: Node, key: str, value: Node) -> Node:
    """Apply an override such as `_sampler.trials=60` or `_pruner=asha`."""
    path = split(key, value.place)
    if path[0] in SECTIONS and len(path) > 1:
        document = document.put(path[:1], _spelled_out(document.child(path[0])))
        if path[1] not in ("_name", "config"):
            path = (path[0], "config", *path[1:])
    elif path[0] == "_race" and len(path) > 1:
        document = document.put(path[:1], Node({}, value.place))
    elif path[0] == "_focus" and len(path) > 1:
        path = (path[0], ".".join(path[1:]))
    elif path[0] in ("_variants", "_stages") and len(path) > 2:
        path = _in_overlay(document, path)
    if path == ("_launcher", "_name"):
        document = _without_other_launchers_settings(document, value)
    try:
        return document.put(path, value)
    except LookupError:
        raise error(f"{quote(key)} leads nowhere.", value.place) from None


def _in_overlay(document: Node, path: Steps) -> Steps:
    """In a variant or a stage, a whole path is one key."""
    if document.find(path[:2]) is None:
        names = table.value if (table := document.child(path[0])) and table.is_object else ()
        message = f"{path[0]} has no {quote(path[1])}."
        raise error(message, COMMAND_LINE, did_you_mean(path[1], names))
    depth = 3 if path[2] == "_search" and len(path) > 3 else 2
    return (*path[:depth], ".".join(path[depth:]))


def _without_other_launchers_settings(document: Node, name: Node) -> Node:
    """The file's settings go. Those from the command line stay, so their order does not matter."""
    old, config = document.find(("_launcher", "_name")), document.find(("_launcher", "config"))
    if not old or old.value in (name.value, REQUIRED) or not config or not config.is_object:
        return document
    typed = {key: node for key, node in config.value.items() if node.place == COMMAND_LINE}
    return document.put(("_launcher", "config"), Node(typed, config.place))


def _spelled_out(node: Node | None) -> Node:
    if node is None or node.value is None:
        return Node({}, COMMAND_LINE)
    return Node({"_name": node}, node.place) if isinstance(node.value, str) else node


def read_section(document: Node, key: str) -> Section | None:
    written = document.child(key)
    if written is None or written.value is None:
        return None
    node = _spelled_out(written)
    form = f'Write {key}: {{_name: "...", config: {{...}}}}.'
    name = node.child("_name")
    if name is None or not isinstance(name.value, str) or name.value == REQUIRED:
        raise error(f"{key} needs a _name.", node.place, form)
    for inner, child in node.value.items():
        if inner not in ("_name", "config"):
            raise error(f"{quote(inner)} belongs inside the config of {key}.", child.place, form)
        if inner == "config" and not child.is_object:
            raise error(f"the config of {key} must be an object.", child.place, form)
    return Section(node)


def read_race_margin(document: Node) -> float | None:
    """The `margin` of `_race`, which is 0 by default; None if the study has no race."""
    node = document.child("_race")
    if node is None or node.value is None or node.value is False:
        return None
    settings = {} if node.value is True else node.plain
    margin: Any = settings.get("margin", 0) if isinstance(settings, dict) else None
    if type(margin) not in (int, float) or settings.keys() - {"margin"} or not margin >= 0:
        hint = "Write _race: true, or _race: {margin: 0.002} with a margin of 0 or more."
        raise error(f"_race cannot be {quote(node.plain)}.", node.place, hint)
    return margin


def read_paths(document: Node, key: str) -> list[Node]:
    """The entries of `_pool` or `_compare`."""
    node = document.child(key)
    if node is None or node.value is None:
        return []
    entries: list[Node] = node.value if isinstance(node.value, list) else [node]
    for entry in entries:
        if not isinstance(entry.value, str):
            message = f"{key} lists paths, and {quote(entry.plain)} is none."
            raise error(message, entry.place, f'Write {key}: ["data_path"].')
        split(entry.value, entry.place)
    return entries


def read_focus(document: Node) -> Node:
    focus = document.child("_focus")
    if focus is None or focus.value is None:
        return Node({}, document.place)
    hint = 'Write _focus: {optimizer.lr: "lr="}.'
    if not focus.is_object:
        raise error("_focus must be an object of paths and labels.", focus.place, hint)
    for path, label in focus.value.items():
        if not isinstance(label.value, str):
            raise error(f"the _focus label for {quote(path)} must be text.", label.place, hint)
    return focus


def read_plugins(document: Node, folder: Path) -> list[Plugin]:
    node = document.child("_plugins") or Node([], document.place)
    plugins = []
    for entry in node.value if isinstance(node.value, list) else [node]:
        target = entry.value if isinstance(entry.value, str) else ""
        if target.endswith(".py") and target.isprintable():
            home = Path.cwd() if entry.place == COMMAND_LINE else folder
            target = os.path.abspath(home / os.path.expanduser(target))
        elif not all(part.isidentifier() for part in target.split(".")):
            message = f"the plugin {quote(entry.plain)} is no .py file and no module's name."
            raise error(message, entry.place, 'Write _plugins: ["my_models.py", "my.package"].')
        plugins.append(Plugin(target, entry.place))
    return plugins

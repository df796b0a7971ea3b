"""Which of a run's objects have changed since training began, and how to change them again.

A resumed run builds the same objects as the first attempt did, so each is known by the path that
leads to it, such as `imodel.shadow.weight`. Only what has changed since is saved.
"""

from __future__ import annotations

import contextlib
import operator
import os
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlk.attributes import pickling, shapes
from dlk.attributes.shapes import ITEMS, StateShape
from dlk.credentials import redact
from dlk.errors import ConfigError, Diagnostic, some
from dlk.patterns import matches

Saved = dict[str, Any]
"""The pickled changes, and the names of the `unsaved` attributes. Plain data and tensors."""

_CONTENT, _ABSENT = "=", object()


@dataclass(eq=False, slots=True)
class _Node:
    name: str
    value: Any
    shape: StateShape
    before: Any = None
    """A holder's members, or a leaf's checksum; `_ABSENT` once a leaf is known to have changed."""


class AttributeTracker:
    def __init__(
        self,
        ignored: Sequence[str] = (),
        skipped: Callable[[Any, Iterable[str]], Collection[str]] = lambda holder, keys: (),
        *,
        folder: Path | None = None,
        trusted: bool = False,
    ) -> None:
        """`ignored` are the user's patterns, and `skipped` says which of a holder's keys are
        saved in another way. A path into the run's `folder` follows it to a branch or a new place.
        A `trusted` checkpoint may hold any pickle."""
        self._homes = [os.path.abspath(folder), str(folder)] if folder else []
        self.ignored, self._skipped, self._is_trusted = list(ignored), skipped, trusted
        self._nodes: dict[int, _Node] = {}
        self._named: dict[str, _Node] = {}
        self._found: dict[str, list[str]] = {}
        """The names that each call of `watch` added, by its first root."""

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def know(self, objects: Mapping[str, Any]) -> None:
        """Give names to objects that are saved in another way, so that others may refer to them."""
        for name, value in objects.items():
            self._add(name, value, StateShape.HANDLE)

    def watch(self, roots: Mapping[str, Any]) -> None:
        """Note the present state of these objects, and of all that they lead to."""
        found: deque[_Node] = deque()
        known = len(self._named)
        for name, value in roots.items():
            shape = shapes.shape_of(value)
            found += self._add(
                name, value, StateShape.HOLDER if shape is StateShape.HANDLE else shape
            )
        leaves = []
        while found:
            node = found.popleft()
            if node.shape is StateShape.LEAF:
                leaves.append(node)
            elif node.shape is not StateShape.HANDLE:
                node.before = self._members(node)
                for name, value in _children(node):
                    found += self._add(name, value, shapes.shape_of(value))
        for node in leaves:
            node.before = shapes.checksum(node.value, self._is_followed)
        self._found[next(iter(roots))] = [*self._named][known:]

    def forget(self, root: str) -> None:
        """Stop following what was found under this name, as it is about to be made anew."""
        for name in self._found.pop(root, ()):
            del self._nodes[id(self._named.pop(name).value)]

    def found_under(self, root: str) -> list[Any]:
        """The objects that were first found under this name."""
        return [self._named[name].value for name in self._found.get(root, ())]

    def reached(self, *values: Any) -> list[Any]:
        """The watched objects that these lead to."""
        found = [self._nodes[id(value)] for value in values if id(value) in self._nodes]
        seen = set(found)
        for node in found:  # it grows
            for _, value in _children(node) if isinstance(node.before, dict) else ():
                if (child := self._nodes.get(id(value))) and child not in seen:
                    seen.add(child)
                    found.append(child)
        return [node.value for node in found]

    def save(self) -> Saved:
        changes, unsaved, replaced = self._changed_leaves()
        for node in self._named.values():
            if node.shape is StateShape.HOLDER:
                changes |= {
                    (node.name, key): value
                    for key, value in self._changed_members(node, replaced).items()
                    if not (value and self._is_new_handle(key, *value))
                }

        def name_of(value: Any) -> Any:
            for index, home in enumerate(self._homes) if type(value) is str else ():
                if f"{value}{os.sep}".startswith(f"{home}{os.sep}"):
                    return index, value.removeprefix(home)
            node = self._nodes.get(id(value))
            return node.name if node and id(value) not in replaced else None

        def dumps(value: Any) -> Saved:
            return pickling.dumps(value, name_of, trusted=self._is_trusted)

        with contextlib.suppress(Exception):  # a class's own way of pickling can raise anything
            return (dumps(changes) if changes else {}) | {"unsaved": unsaved}
        for place, value in list(changes.items()):
            try:
                dumps(value)
            except Exception:
                unsaved.append(_label(self._named[place[0]], place[1]))
                del changes[place]
        return dumps(changes) | {"unsaved": unsaved}

    def restore(self, saved: Saved) -> None:
        """Bring the watched objects to the saved state, whatever has happened to them meanwhile."""

        def named(key: Any) -> Any:
            return self._find(key).value if isinstance(key, str) else self._homes[key[0]] + key[1]

        changes = pickling.loads(saved, named, trusted=self._is_trusted) if "bytes" in saved else {}
        for node in self._named.values():
            for key, value in self._changed_members(node, ()).items():
                is_left = _label(node, key) in saved["unsaved"]
                if not is_left and not (value and self._is_new_handle(key, *value)):
                    before = (node.before[key],) if key in node.before else ()
                    changes.setdefault((node.name, key), before)
        for (name, key), value in changes.items():
            if matches(name, self.ignored):
                continue
            node = self._find(name)
            if key == _CONTENT:
                shapes.fill(node.value, value)
                node.before = _ABSENT
            elif value or key in shapes.members(node.value):
                shapes.set_member(node.value, key, *value)

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[list[str]]:
        """Fills a list, on the way out, with the attributes that the user's loading code sets."""
        holders = [node for node in self._named.values() if node.shape is StateShape.HOLDER]
        before = [_Node(n.name, n.value, n.shape, self._members(n)) for n in holders]
        names: list[str] = []
        yield names
        names += [_label(node, key) for node in before for key in self._changed_members(node, ())]

    def unsaved(self, saved: Saved, handed_over: Sequence[str] = ()) -> list[str]:
        """The attributes whose state a checkpoint lacks, and that nobody has answered for."""
        return [
            name
            for name in dict.fromkeys(saved.get("unsaved", ()))
            if not matches(name, self.ignored)
            and not any(f"{name}.".startswith(f"{each}.") for each in handed_over)
        ]

    def _add(self, name: str, value: Any, shape: StateShape) -> list[_Node]:
        if shape is StateShape.ATOM or id(value) in self._nodes:
            return []
        name = value.__qualname__ if isinstance(value, type) else name
        while name in self._named:
            name += "'"
        is_ignored = self.ignored and matches(name, self.ignored)
        node = _Node(name, value, StateShape.HANDLE if is_ignored else shape)
        self._nodes[id(value)] = self._named[name] = node
        return [node]

    def _find(self, name: str) -> _Node:
        if name not in self._named:
            raise refusal([name], "which its code no longer builds")
        return self._named[name]

    def _members(self, node: _Node) -> dict[str, Any]:
        found = shapes.members(node.value)
        for key in self._skipped(node.value, found) if len(found) > 1 else ():
            found.pop(key, None)
        return found

    def _is_followed(self, value: Any) -> bool:
        return (
            node := self._nodes.get(id(value))
        ) is not None and node.shape is not StateShape.LEAF

    def _changed_leaves(self) -> tuple[dict[tuple[str, str], Any], list[str], set[int]]:
        """The new contents, the names of what cannot be read, and the ids of what is replaced."""
        contents: dict[tuple[str, str], Any] = {}
        unreadable, replaced = [], set()
        known = (node.value for node in self._named.values() if node.shape is StateShape.HANDLE)
        weights = {shapes.memory_of(each): each for each in known}
        for node in (node for node in self._named.values() if node.shape is StateShape.LEAF):
            if (memory := shapes.memory_of(node.value)) and memory in weights:
                contents[node.name, _CONTENT] = weights[memory], None
                continue
            if node.before is not _ABSENT:
                now = shapes.checksum(node.value, self._is_followed)
                if now is None or node.before is None:
                    unreadable.append(node.name)
                    continue
                if now == node.before:
                    continue
                node.before = _ABSENT
            if (content := shapes.content(node.value)) is node.value:
                replaced.add(id(node.value))
            else:
                contents[node.name, _CONTENT] = content
        for node in reversed(self._named.values()) if replaced else ():
            if node.shape is StateShape.FIXED and any(
                id(v) in replaced for _, v in _children(node)
            ):
                replaced.add(id(node.value))
        unreadable += [n for i in replaced if "." not in (n := self._nodes[i].name)]  # a root
        return contents, unreadable, replaced

    def _changed_members(self, node: _Node, replaced: Collection[int]) -> dict[str, Any]:
        """Each with a tuple of its new value, which is empty if it has been deleted."""
        if node.shape is not StateShape.HOLDER:
            return {}
        before, now = node.before, self._members(node)
        changed: dict[str, Any] = {key: () for key in before if key not in now}
        for key, value in now.items():
            was = before.get(key, _ABSENT)
            if key == ITEMS:
                is_same = len(was) == len(value) and all(map(operator.is_, was, value))
                is_same = is_same and not (replaced and any(id(v) in replaced for v in value))
            else:
                is_same = was is value and id(value) not in replaced
            if not is_same:
                changed[key] = (value,)
        return {k: v for k, v in changed.items() if not matches(_label(node, k), self.ignored)}

    def _is_new_handle(self, key: str, value: Any) -> bool:
        """Whether a member is a handle, or some handles, that a resumed run opens for itself."""
        if isinstance(value, str):
            return bool(redact(value) != value)  # so it does with a credential
        is_dict = type(value) is dict
        is_several = key == ITEMS or is_dict or type(value) in (list, tuple)
        items = [*(value.values() if is_dict else value)] if is_several else [value]
        items = [item for item in items if not isinstance(item, str)]  # a dict's keys
        return bool(items) and all(
            id(item) not in self._nodes and shapes.shape_of(item) is StateShape.HANDLE
            for item in items
        )


def refusal(names: Sequence[str], why: str = "which dlk could not save") -> ConfigError:
    message = f"This run cannot be resumed: it depends on {some(list(names))}, {why}."
    hint = (
        "Train it anew with --only NAME --restart. If the result does not depend on that, name it "
        f'in the manager\'s config: ignore_state: ["{names[0]}"].'
    )
    return ConfigError(Diagnostic(message, hint=hint))


def _label(node: _Node, key: str) -> str:
    if key in (ITEMS, _CONTENT):
        return node.name
    is_global = isinstance(node.value, types.FunctionType) and key[:2] != "__"
    return f"{node.value.__module__ if is_global else node.name}.{key}"


def _children(node: _Node) -> Iterator[tuple[str, Any]]:
    for key, value in node.before.items():
        if key != ITEMS:
            yield _label(node, key), value
        elif not isinstance(node.value, dict):
            yield from ((f"{node.name}.{index}", item) for index, item in enumerate(value))
        else:
            # A key that is no text may be an id, or the number of a hook, which will not last.
            for index, (name, item) in enumerate(zip(value[::2], value[1::2], strict=True)):
                yield f"{node.name}.{name if isinstance(name, str) else index}", item
                yield f"{node.name}.key{index}", name

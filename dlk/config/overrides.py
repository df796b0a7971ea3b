"""PATH=VALUE and --search PATH=LIST: reading them, and fitting them to the file's own axes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from dlk.config.axes import Axes, Axis, Column, distinct_rows, size, title
from dlk.config.faults import check_depth, check_runs, error, quote
from dlk.config.node import Node, Steps, Unquoted, canonical, from_python
from dlk.config.paths import MODULE_KINDS, ROOT_KEYS, block_of, in_component, kind_of
from dlk.credentials import remember
from dlk.errors import Place

COMMAND_LINE = Place("command line")

# An integer too long for int() becomes infinity, which `from_python` refuses.
_JSON = json.JSONDecoder(
    parse_constant=str, parse_int=lambda text: int(text) if len(text) < 400 else float(text)
)
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"'([^']*)'(?=\s*[,\]])|[^,\[\]]+")


def split_override(text: str) -> tuple[str, str]:
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        hint = "Write PATH=VALUE, as in optimizer.lr=0.01, with no spaces around the =."
        raise error(f"{quote(text)} is not an override.", COMMAND_LINE, hint)
    remember(parse_value(value).plain, path)
    return path.strip(), value


def parse_value(text: str) -> Node:
    """A JSON literal, or a bracketed list that may hold bare words; otherwise the text itself."""
    stripped = text.strip()
    try:
        value, end = _list(stripped, 0, 1) if stripped[:1] == "[" else _JSON.raw_decode(stripped)
    except json.JSONDecodeError:
        value, end = text, len(text)
    except RecursionError:
        raise error(f"{quote(text)} is nested too deeply.", COMMAND_LINE) from None
    node = from_python(value if end >= len(stripped) else text, COMMAND_LINE)
    return _marked(node, text)


def _marked(node: Node, typed: str) -> Node:
    """The node, with each word that stands in `typed` without quotes marked as such."""
    if isinstance(node.value, list):
        return Node([_marked(item, typed) for item in node.value], node.place)
    is_word = isinstance(node.value, str) and not any(q + node.value + q in typed for q in "'\"")
    return Unquoted(node.value, node.place) if is_word else node


def _list(text: str, start: int, depth: int) -> tuple[list[Any], int]:
    check_depth(depth, COMMAND_LINE)
    items: list[Any] = []
    index = _skip_space(text, start + 1)
    while not text.startswith("]", index):
        item, index = _item(text, index, depth)
        items.append(item)
        index = _skip_space(text, index)
        if text.startswith(",", index):
            index = _skip_space(text, index + 1)
        elif not text.startswith("]", index):
            raise json.JSONDecodeError("not a list", text, index)
    return items, index + 1


def _item(text: str, index: int, depth: int) -> tuple[Any, int]:
    if text.startswith("[", index):
        return _list(text, index, depth + 1)
    if text.startswith(('"', '{"', "{ ", "{}"), index):
        return _JSON.raw_decode(text, index)
    word = _WORD.match(text, index)
    if word is None:
        raise json.JSONDecodeError("not a list", text, index)
    return word[1] if word[1] is not None else parse_value(word[0].strip()).plain, word.end()


def _skip_space(text: str, index: int) -> int:
    match = _SPACE.match(text, index)
    return match.end() if match else index


def read_override(text: str, axes: Axes) -> Axis:
    path, value = split_override(text)
    return axes.read(path, Node([parse_value(value)], COMMAND_LINE), "override")


def read_search(text: str, axes: Axes) -> Axis:
    path, value = split_override(text)
    candidates = parse_value(value)
    # A comprehension would otherwise pass for a list of bare words.
    if " for " in value and "(" in value and not re.match(r"\s*\[\s*\"[^\"]*\"\s*[,\]]", value):
        candidates = Node(value, COMMAND_LINE)
    return axes.read(path, candidates, "search")


def outline(path: Steps) -> Steps:
    """`path` without the steps that a short spelling may leave out."""
    block = block_of(path)
    rest = path[len(block) :]
    if rest in (("_name",), ("_base",)):
        rest = ()
    elif rest[:1] == ("config",) and len(rest) > 1:
        rest = rest[1:]
    return (block[1:] if block[:1] == ("root",) else block) + rest


def aims_at(edit: Column, path: Steps) -> bool:
    """Whether a column from the command line names the full `path`, however it spells it."""
    wanted, found = outline(edit.steps), outline(path)
    if wanted == found or not wanted:
        return wanted == found
    start = len(found) - len(wanted)
    if start < 0 or found[start + 1 :] != wanted[1:] or start >= len(block_of(path)) - 1:
        return False
    is_parameter = in_component(path) and path == block_of(path) and wanted[0] not in ROOT_KEYS
    is_variable = len(wanted) == 1 and kind_of(wanted[0]) not in MODULE_KINDS and not is_parameter
    return not is_variable and wanted[0] in (found[start], kind_of(found[start]))


def fit(axis: Axis, paths: Sequence[Steps], edits: Sequence[Axis]) -> Axis:
    """`axis`, with the command line's values in each column that it names.

    The column stays where it is, so that runs keep their order and names their form.
    """
    for edit in edits:
        for new in edit:
            for index, path in enumerate(paths):
                if aims_at(new, path) and _can_stand_at(new, path):
                    # Paired values are pinned here, and vary later as an axis of their own.
                    values = new.candidates if len(edit) == 1 else new.candidates[:1]
                    axis = _replace_column(axis, index, new.taking(values), path == block_of(path))
    return axis


def _can_stand_at(edit: Column, path: Steps) -> bool:
    """A whole block, or none, cannot take the place of a name."""
    is_name = path[-1] in ("_name", "_base") and edit.steps[-1] != path[-1]
    return not is_name or all(isinstance(each.value, str) for each in edit.candidates)


def _replace_column(axis: Axis, index: int, new: Column, is_module: bool) -> Axis:
    old = axis[index]
    new = new.taking(new.candidates, replaces=old.replaces)
    others = distinct_rows(
        [[c.candidates[row] for c in axis if c is not old] for row in range(size(axis))]
    )
    values = []
    for value in new.candidates:
        named = [c for c in old.candidates if is_module and title(c) == value.plain]
        if is_module and not named and new.steps[-1] == "_name":
            named = [Node({"_name": value}, value.place)]
        values += [row[0] for row in distinct_rows([[c] for c in named])] or [value]
    before, after = ([c.plain for c in column] for column in (old.candidates, values))
    if (
        len(axis) == 1
        and not (old.distribution or new.distribution)
        and (canonical(before) == canonical(after))
    ):
        return (old.taking(values, replaces=new),)
    check_runs(len(others) * len(values), new.place)
    rows = [[*row[:index], value, *row[index:]] for value in values for row in others]
    place = new.place if new.is_written else old.place
    return tuple(
        column.taking(
            cells, place=place, distribution=new.distribution, source=new.source, replaces=new
        )
        if column is old
        else column.taking(cells)
        for column, cells in zip(axis, zip(*rows, strict=True), strict=True)
    )

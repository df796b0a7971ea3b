"""Kinds, and what a dotted or short path points at. Full paths start with "root"."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dlk.config.faults import check_depth, error, quote
from dlk.config.node import Shape, Steps, key_in
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean

MODULE_KINDS = frozenset(
    {"root", "task", "manager", "callback", "datamodule", "imodel", "model", "embedding"}
    | {"encoder", "decoder", "module", "initmethod", "loss", "optimizer", "scheduler"}
    | {"processor", "subprocessor", "postprocessor", "metric", "logger"}
)
ROOT_KEYS = ("save_dir", "data_path", "seed", "monitor", "mode", "threads", "freeze", "reinit")
BUDGET_KEYS = frozenset({"max_epochs", "max_steps"})
INCIDENTAL_KEYS = frozenset(
    {"save_dir", "threads", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor"}
    | {"checkpoint_steps", "log_every_n_steps", "enable_progress_bar", "enable_model_summary"}
    | {"profiler", "default_root_dir", "logger", "checkpoint_frozen", "ignore_state"}
)
SEED_NAMES = ("seed", "random_seed", "random_state", "manual_seed", "seed_everything")
"""What scripts call their seed."""
ROOT = ("root",)
SEED = (*ROOT, "config", "seed")
DATA = (*ROOT, "config", "data_path")
FOLD = (*ROOT, "task", "datamodule", "config", "fold")
VARIANT = "variant"
OWN_KEYS = ("_name", "_base", "_link", "_partial")

# Where a block goes when a short path names one that the config does not have yet.
HOMES = {
    **dict.fromkeys(("datamodule", "manager", "imodel"), ("task",)),
    **dict.fromkeys(("callback", "logger"), ("task", "manager")),
    **dict.fromkeys(
        ("model", "loss", "metric", "optimizer", "scheduler", "postprocessor"), ("task", "imodel")
    ),
}


class Ambiguous(ConfigError):
    """A short path fits several blocks."""


def kind_of(key: str) -> str:
    """The text before any "@": `callback@stop` is a callback."""
    return key.partition("@")[0]


def kind_at(path: Steps) -> str:
    """The kind of the block at `path`. An item of the list `callbacks` is a callback."""
    if not is_item(path):
        return kind_of(path[-1])
    kind = kind_of(path[-2])
    return next((one for one in MODULE_KINDS if kind in (f"{one}s", f"{one}es")), kind)


def is_item(path: Steps) -> bool:
    return len(path) > 1 and path[-1].isdecimal()


def in_component(path: Steps) -> bool:
    """Whether `path` lies inside a part of the task, where keys name parameters."""
    return len(path) > 3 and path[:2] == (*ROOT, "task")


def split(text: str, place: Place) -> Steps:
    steps = tuple(text.strip().split("."))
    if "" in steps:
        raise error(f"{quote(text)} is not a path.", place, "A path looks like optimizer.lr.")
    check_depth(len(steps), place)
    return steps


def full(path: str) -> Steps:
    """The reverse of `dotted`."""
    return ROOT if path == "root" else (*ROOT, *path.split("."))


def dotted(path: Steps) -> str:
    """A full path as users write it: from inside root."""
    return ".".join(path[1:]) or "root"


def within(path: Steps, outer: Steps) -> bool:
    return path[: len(outer)] == outer


@functools.lru_cache(maxsize=4096)
def block_of(path: Steps) -> Steps:
    """The part of `path` that runs through module blocks."""
    for index, step in enumerate(path):
        if kind_of(step) == "config" or step in OWN_KEYS:
            return path[:index]
    return path


def is_block(path: Steps) -> bool:
    """Whether `path` ends at a module block or a config block, and not at a value in one."""
    rest = path[len(block_of(path)) :]
    return not rest or (len(rest) == 1 and rest[0] not in OWN_KEYS)


def leaves_name_alone(path: Steps) -> bool:
    """Whether the value at `path` is a budget, or never changes a result."""
    block = block_of(path)
    in_logger = "loggers" in block[3:4] or any(kind_of(step) == "logger" for step in block)
    return in_logger or path[-1] in BUDGET_KEYS | INCIDENTAL_KEYS or path == (*ROOT, "_name")


def components(shape: Shape, path: Steps) -> Iterator[Steps]:
    """The path of every module block below the one at `path`."""
    for key, child in shape.children.items():
        if kind_of(key) != "config" and key not in OWN_KEYS:
            yield (*path, key)
            yield from components(child, (*path, key))


@functools.lru_cache(maxsize=4096)
def locate(shape: Shape, base: Steps, steps: Steps, kinds: frozenset[str], place: Place) -> Steps:
    """The full path that `steps` means in the object at `base`, whose shape is `shape`."""
    head = steps[0]
    if block_of(base) != base:
        return base + steps
    if not base:
        inside = steps[1:] if head == "root" else steps
        return locate(shape.at(ROOT), ROOT, inside, kinds, place) if inside else ROOT
    if head in shape.children or head in OWN_KEYS or kind_of(head) == "config":
        return _descend(shape, base, steps, kinds, place)
    is_variable = base == ROOT and (head in ROOT_KEYS or head in shape.at(("config",)).children)
    if is_variable and (len(steps) == 1 or not _named(head, shape, base)):
        return (*ROOT, "config", *steps)
    adds_block = kind_of(head) in kinds and steps[1:] in ((), ("_name",), ("_base",))
    is_study = base == ROOT and bool({"imodel", "manager"} & set(shape.at(("task",)).children))
    # The core reading of a lone kind adds a child, but the root of a study has no use for one.
    if adds_block and len(steps) == 1 and not is_study:
        return base + steps
    found = _named(head, shape, base, tagged=not adds_block or len(steps) > 1)
    if len(found) > 1:
        options = " or ".join(".".join((*path[len(base) :], *steps[1:])) for path in found)
        message = f"{quote('.'.join(steps))} is ambiguous."
        raise Ambiguous(Diagnostic(message, place, f"Write {options}."))
    if found:
        return _descend(shape.at(found[0][len(base) :]), found[0], steps[1:], kinds, place)
    if adds_block:
        home = HOMES.get(kind_of(head), ()) if is_study else ()
        return base + home + steps
    if base == ROOT and len(steps) == 1:
        return (*ROOT, "config", head)
    if len(steps) == 1:
        hint = did_you_mean(head, kinds) or f"For a parameter, write config.{head}."
        raise error(f"{quote(head)} is no kind of block in {dotted(base)}.", place, hint)
    raise _no_block(steps, base, [path[-1] for path in components(shape, base)], place)


def locate_in_run(
    shape: Shape, base: Steps, steps: Steps, kinds: frozenset[str], place: Place
) -> Steps:
    """Like `locate`, given the whole file's shape: a short path may also point outside `base`.

    A path that spells out "config" is not short, so it keeps the core language's meaning.
    """
    here = shape.at(base)
    if block_of(base) != base or steps[0] in here.children:
        return locate(here, base, steps, kinds, place)
    if any(kind_of(step) == "config" for step in steps):
        return base + steps
    is_near = base and len(steps) > 1 and _named(steps[0], here, base)
    if is_near or (len(steps) == 1 and (kind_of(steps[0]) in kinds or steps[0] in OWN_KEYS)):
        return locate(here, base, steps, kinds, place)
    return locate(shape, (), steps, kinds, place)


def _named(key: str, shape: Shape, base: Steps, tagged: bool = True) -> list[Steps]:
    paths = [base, *components(shape, base)]
    exact = [path for path in paths if path[-1] == key]
    return exact or [path for path in paths if tagged and kind_of(path[-1]) == key]


def _descend(shape: Shape, base: Steps, steps: Steps, kinds: frozenset[str], place: Place) -> Steps:
    """Follow `steps` through module blocks, putting in the "config" that a short path omits."""
    if not steps:
        return base
    head = steps[0]
    if head in OWN_KEYS or kind_of(head) == "config":
        return base + steps
    if "0" in shape.children:
        index = key_in(list(shape.children), head)
        if index is None:
            message = f"{quote('.'.join(steps))} leads nowhere: {dotted(base)} is a list."
            raise error(message, place, f"Step to an item, from 0 to {len(shape.children) - 1}.")
        head = str(index)
    if head in shape.children:
        return _descend(shape.children[head], (*base, head), steps[1:], kinds, place)
    if head not in shape.at(("config",)).children:
        if kind_of(head) in kinds and steps[1:] in ((), ("_name",), ("_base",)):
            return base + steps
        if len(steps) > 1 and (kind_of(head) in kinds or "config" in steps or base[-1] == "task"):
            raise _no_block(steps, base, [k for k in shape.children if k not in OWN_KEYS], place)
    return (*base, "config", *steps)


def _no_block(steps: Steps, base: Steps, keys: list[str], place: Place) -> ConfigError:
    message = f"{quote('.'.join(steps))} leads nowhere: {dotted(base)} has no {quote(steps[0])}."
    has = f"It has: {', '.join(dict.fromkeys(keys))}." if keys else ""
    add = f'Add the block first, as {steps[0]}: {{_name: "..."}}. ' * (steps[0] in MODULE_KINDS)
    return error(message, place, (did_you_mean(steps[0], keys) or add) + has)

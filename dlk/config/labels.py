"""What each choice is called: its key in `params` and its label in a name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from dlk.config.axes import Choice
from dlk.config.node import Steps
from dlk.config.overrides import outline
from dlk.config.paths import block_of, dotted

T = TypeVar("T", bound=Hashable)


def param_keys(choices: Iterable[Choice]) -> dict[tuple[Steps, str], str]:
    """By owner and written key: that key, with as much of its block's path as sets it apart."""

    def spellings(item: tuple[Steps, str]) -> list[str]:
        owner, key = item
        block = block_of(owner)[1:]
        partial = [".".join((*block[start:], key)) for start in reversed(range(len(block)))]
        return [key, *partial, ".".join((*owner[1:], key)), ".".join((*owner, key))]

    return _shortest_distinct({(c.owner, c.column.key) for c in choices}, spellings)


def name_labels(choices: Iterable[Choice]) -> dict[Steps, str]:
    """By path: its last step, with as many steps before that as set it apart."""

    def spellings(path: Steps) -> list[str]:
        steps = outline(path) or path
        starts = [i for i, step in enumerate(steps) if not step.lstrip("-").isdigit()]
        return [*(".".join(steps[start:]) for start in reversed(starts)), dotted(path)]

    return _shortest_distinct({choice.path for choice in choices}, spellings)


def _shortest_distinct(items: set[T], spellings: Callable[[T], Sequence[str]]) -> dict[T, str]:
    remaining = {item: list(spellings(item)) for item in items}
    while True:
        users = defaultdict(list)
        for options in remaining.values():
            users[options[0]].append(options)
        clashing = [o for group in users.values() if len(group) > 1 for o in group if len(o) > 1]
        if not clashing:
            return {item: options[0] for item, options in remaining.items()}
        for options in clashing:
            del options[0]
